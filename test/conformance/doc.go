// Package conformance runs the OCI validation suite on runc and on csbx.
package conformance
