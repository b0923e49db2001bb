package main

import (
	"slices"
	"strings"

	"github.com/urfave/cli/v2"
)

// flagsFirst moves a verb's flags before its id, since runc takes them on either
// side and urfave/cli does not. What follows the id of exec and ps is not theirs.
func flagsFirst(app *cli.App, args []string) []string {
	verb := 1
	for verb < len(args) && flagWords(app.Flags, args[verb]) > 0 {
		verb += flagWords(app.Flags, args[verb])
	}
	if verb >= len(args) {
		return args
	}
	command := app.Command(args[verb])
	if command == nil || command == execCommand || command == psCommand || !strings.HasPrefix(command.ArgsUsage, "ID") {
		return args
	}
	var flags, operands []string
	for rest := args[verb+1:]; len(rest) > 0; {
		switch words := flagWords(command.Flags, rest[0]); {
		case rest[0] == "--":
			operands, rest = append(operands, rest[1:]...), nil
		case words == 0:
			operands, rest = append(operands, rest[0]), rest[1:]
		case words > len(rest):
			return args // A value is missing, which is the parser's to say.
		default:
			flags, rest = append(flags, rest[:words]...), rest[words:]
		}
	}
	return slices.Concat(args[:verb+1], flags, []string{"--"}, operands)
}

// flagWords returns how many arguments a flag takes up, or 0 if word is none.
func flagWords(flags []cli.Flag, word string) int {
	name := strings.TrimLeft(word, "-")
	if name == word || name == "" {
		return 0
	}
	for _, flag := range flags {
		if described, ok := flag.(cli.DocGenerationFlag); ok && described.TakesValue() && slices.Contains(flag.Names(), name) {
			return 2
		}
	}
	return 1
}
