// Package confine is going away.
package confine

// CloseInherited is left to package helper.
func CloseInherited(int) error { return nil }
