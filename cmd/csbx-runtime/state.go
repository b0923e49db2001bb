package main

import (
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/container"
)

var stateCommand = &cli.Command{
	Name:        "state",
	Usage:       "print the state of a container as JSON",
	ArgsUsage:   "ID",
	Description: "Example: csbx-runtime state job1",
	Action: onContainer(0, func(_ *cli.Context, target *container.Container) error {
		return indentedJSON().Encode(printable(target.State()))
	}),
}

// printedState has its keys in runc's order, on which scripts rely.
type printedState struct {
	Version     string               `json:"ociVersion"`
	ID          string               `json:"id"`
	PID         int                  `json:"pid"`
	Status      specs.ContainerState `json:"status"`
	Bundle      string               `json:"bundle"`
	Rootfs      string               `json:"rootfs"`
	Created     time.Time            `json:"created"`
	Annotations map[string]string    `json:"annotations,omitempty"`
	Owner       string               `json:"owner"`
	ReportDir   string               `json:"reportDir"`
}

func printable(s container.State) printedState {
	return printedState{s.Version, s.ID, s.Pid, s.Status, s.Bundle, s.Rootfs, s.Created, s.Annotations, s.Owner, s.ReportDir}
}
