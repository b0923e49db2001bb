package main

import (
	_ "embed"
	"fmt"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/container"
)

//go:embed completion.bash
var bashCompletion string

// The library's own completion runs the half-typed command line, which is not
// safe for one that holds a container's command. These scripts are static.
var completionCommand = &cli.Command{
	Name:        "completion",
	Usage:       "print the completion script for a shell",
	ArgsUsage:   "bash|zsh|fish",
	Description: "Example: source <(csbx-runtime completion bash)",
	Action: func(c *cli.Context) (err error) {
		var script string
		switch strings.Join(c.Args().Slice(), " ") {
		case "bash":
			script = bashScript(c.App)
		case "zsh":
			script = "(( $+functions[compdef] )) || { autoload -U compinit && compinit; }\n" +
				"autoload -U bashcompinit && bashcompinit\n" + bashScript(c.App)
		case "fish":
			script, err = c.App.ToFishCompletion()
		default:
			err = errUsage(c)
		}
		if err == nil {
			_, err = fmt.Print(script)
		}
		return err
	},
}

// bashScript fills in a case for each verb, and one for the words before any.
func bashScript(app *cli.App) string {
	var cases strings.Builder
	describe := func(verb string, flags []cli.Flag, words []string, takesID bool) {
		var all, valued []string
		for _, flag := range flags {
			for _, name := range flag.Names() {
				name = strings.Repeat("-", min(len(name), 2)) + name
				all = append(all, name)
				if described, ok := flag.(cli.DocGenerationFlag); ok && described.TakesValue() {
					valued = append(valued, name)
				}
			}
		}
		fmt.Fprintf(&cases, "\t'%s') flags='%s' valued='%s' words='%s' ids=%t ;;\n",
			verb, strings.Join(all, " "), strings.Join(valued, " "), strings.Join(words, " "), takesID)
	}
	describe("", app.Flags, commandNames(app.Commands), false)
	for _, command := range app.Commands {
		words := commandNames(command.Subcommands)
		if command.Name == "completion" {
			words = strings.Split(command.ArgsUsage, "|")
		}
		describe(command.Name, command.VisibleFlags(), words, strings.HasPrefix(command.ArgsUsage, "ID") && command != cpCommand)
	}
	return strings.NewReplacer(
		"\t# CASES\n", cases.String(), "PROFILES", strings.Join(container.ProfileNames(), " "),
	).Replace(bashCompletion)
}

func commandNames(commands []*cli.Command) (names []string) {
	for _, command := range commands {
		names = append(names, command.Name)
	}
	return names
}
