// Command example runs a bundle in a microVM through the Go API, and says how it ended.
//
//	go build -tags seccomp -o bin/ ./pkg/container/example
//	sudo bin/example BUNDLE ID
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"

	"github.com/csbx/csbx/pkg/container"
)

func main() {
	container.RunHelper()
	if len(os.Args) != 3 {
		log.Fatal("usage: example BUNDLE ID")
	}
	if err := run(context.Background(), os.Args[1], os.Args[2]); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, bundle, id string) (err error) {
	runtime, err := container.NewRuntime(container.Options{})
	if err != nil {
		return err
	}
	job, process, err := runtime.Create(ctx, id, container.CreateOptions{Bundle: bundle})
	if err != nil {
		return err
	}
	defer job.Close()
	defer func() { err = errors.Join(err, job.Delete(ctx)) }()
	if err := job.Start(ctx); err != nil {
		return err
	}
	status, err := process.Wait()
	if err != nil {
		return err
	}
	fmt.Println(id, "ended with the status", status)
	return nil
}
