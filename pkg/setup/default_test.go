package setup

import (
	"maps"
	"strings"
	"testing"
)

const (
	dropInFile   = "etc/systemd/system/docker.service.d/csbx.conf"
	unitFile     = "lib/systemd/system/docker.service"
	podmanFile   = "etc/containers/containers.conf.d/50-csbx.conf"
	buildSetting = "DOCKER_BUILDKIT_RUNC_COMMAND=/usr/bin/csbx-runtime"
	restart      = "systemctl daemon-reload && systemctl restart docker"
	criTable     = "version = 2\n[plugins.\"io.containerd.grpc.v1.cri\".containerd]\n"
)

func newSystemdHost(t *testing.T, dockerVersion string, etc files) *fakeHost {
	t.Setenv("DOCKER_BUILDKIT", "")
	h := newHost(t, dockerVersion, "/usr/bin", etc)
	h.write(files{"run/systemd/system/x": ""})
	return h
}

// runDocker pretends that dockerd has been started with these variables and flags.
func (h *fakeHost) runDocker(environment string, flags ...string) {
	h.write(files{"run/docker.pid": "7", "proc/7/environ": environment + "\x00", "proc/7/cmdline": "/usr/bin/dockerd\x00" + strings.Join(flags, "\x00")})
}

func (h *fakeHost) wantBuilds(status Status, parts ...string) {
	h.Helper()
	results := checkEngines(h.Host)
	h.want(results[1].Name+"="+string(results[1].Status)+" "+results[1].Detail+" "+results[1].Remedy, append(parts, "docker build="+string(status))...)
}

func TestDefaultAndUndo(t *testing.T) {
	for name, etc := range map[string]files{
		"no files": {},
		"other defaults": {
			dockerFile:     `{"default-runtime": "nvidia", "runtimes": {"nvidia": {"path": "/bin/nvidia"}}}`,
			containerdFile: criTable + "  default_runtime_name = 'runc' # Ours.\n[debug]\nlevel = 'info'\n",
			dropInFile:     "[Service]\nLimitNOFILE=1024\n",
		},
		"a table with no default": {containerdFile: strings.ReplaceAll(criTable+"snapshotter = 'native'\n", "\n", "\r\n")},
	} {
		t.Run(name, func(t *testing.T) {
			h := newSystemdHost(t, "28.0.0", etc)
			before := h.read()
			h.want(h.install(InstallOptions{Default: true, DryRun: true}), "+ Environment="+buildSetting, "!ERROR")
			h.wantFiles("after a dry run", before)

			h.want(h.install(InstallOptions{}), "!ERROR")
			h.want(h.install(InstallOptions{Default: true}), restart, "!reload docker", "!ERROR")
			after := h.read()
			h.want(after[dockerFile], `"default-runtime": "csbx"`)
			h.want(after[dropInFile], "[Service]\nEnvironment="+buildSetting+"\n")
			h.want(after[containerdFile], `default_runtime_name = "csbx"`)
			h.want(after[podmanFile], "[engine]\nruntime = \"csbx\"\n")
			h.wantBuilds(Passed)
			for _, again := range []InstallOptions{{Default: true}, {}} {
				h.want(h.install(again), "!ERROR", "!restart")
				h.wantFiles("after a second run", after)
			}

			h.want(h.install(InstallOptions{Undo: true}), restart, "!ERROR")
			got := h.read()
			maps.DeleteFunc(got, func(path, _ string) bool { return strings.HasSuffix(path, ".csbx-backup") })
			if !maps.Equal(got, before) {
				t.Errorf("after undo, the files are\n%q, not\n%q", got, before)
			}
		})
	}
}

func TestBuildsFollowAnExistingDefault(t *testing.T) {
	const service = "[Service]\nEnvironmentFile=-/etc/default/docker\nExecStart=/usr/bin/dockerd \\\n  -H fd:// $DOCKER_OPTS\n"
	for name, etc := range map[string]files{
		"the plain name":      {dockerFile: `{"default-runtime": "csbx"}`},
		"a profile's name":    {dockerFile: `{"default-runtime": "csbx-c-build"}`},
		"the shim's type":     {dockerFile: `{"default-runtime": "io.containerd.csbx.v2"}`},
		"the operator's name": {dockerFile: `{"default-runtime": "vm", "runtimes": {"vm": {"path": "/opt/bin/csbx-runtime"}}}`},
		"the unit's flag":     {unitFile: service, "etc/systemd/system/docker.service.d/z.conf": "[Service]\nExecStart=\nExecStart=dockerd --default-runtime csbx"},
		"the unit's variable": {unitFile: service, "etc/default/docker": "DOCKER_OPTS=\"--debug --default-runtime=csbx\"\n"},
		"another file":        {unitFile: "[Service]\nExecStart=dockerd --config-file /etc/d.json", "etc/d.json": `{"default-runtime": "csbx"}`},
		"the daemon's flag":   {"run/docker.pid": "7", "proc/7/environ": "", "proc/7/cmdline": "dockerd\x00--add-runtime=vm=csbx-runtime\x00--default-runtime\x00vm\x00"},
	} {
		t.Run(name, func(t *testing.T) {
			h := newSystemdHost(t, "26.0.0", etc)
			h.wantBuilds(Failed, "host's kernel", "csbx-runtime install")
			h.want(h.install(InstallOptions{}), restart, "!ERROR")
			h.want(h.read()[dropInFile], buildSetting)
			h.runDocker(buildSetting)
			h.wantBuilds(Passed)
		})
	}
}

func TestBuildsNeedARestart(t *testing.T) {
	h := newSystemdHost(t, "28.0.0", files{dockerFile: `{"default-runtime": "csbx"}`})
	h.runDocker(buildSetting)
	h.wantBuilds(Failed, "once dockerd is restarted")
	h.runDocker("PATH=/bin")
	h.install(InstallOptions{})
	h.wantBuilds(Failed, restart)
	h.want(h.install(InstallOptions{}), "docker: nothing to change", "until dockerd is restarted", restart)
	h.write(files{"proc/7/cmdline": "sleep\x00"})
	h.wantBuilds(Passed)

	// Undoing must not leave the operator's default without the setting.
	h.want(h.install(InstallOptions{Undo: true}), "ERROR", "the default runtime is csbx")
	h.want(h.read()[dropInFile], buildSetting)
	h.write(files{dockerFile: strings.Replace(h.read()[dockerFile], `"default-runtime": "csbx",`, "", 1)})
	h.runDocker(buildSetting, "--default-runtime=csbx")
	h.want(h.install(InstallOptions{Undo: true}), "ERROR", "command line: the default runtime is csbx")
	h.runDocker(buildSetting)
	h.want(h.install(InstallOptions{Undo: true}), restart, "!ERROR")
	h.want(h.read()[dropInFile], "!BUILDKIT")
}

func TestADefaultThatWouldLeaveBuildsOnTheHostIsRefused(t *testing.T) {
	for reason, etc := range map[string]files{
		"overrides DOCKER_BUILDKIT_RUNC_COMMAND": {"etc/systemd/system/docker.service.d/override.conf": "[Service]\nEnvironment=\"DOCKER_BUILDKIT_RUNC_COMMAND=runc\"\n"},
		"has --default-runtime runc":             {unitFile: "[Service]\nExecStart=dockerd --default-runtime=runc\n"},
		"names the file /etc/d.json":             {unitFile: "[Service]\nExecStart=dockerd --config-file=/etc/d.json\n"},
		"upgrade to Docker 26":                   {"engines/dockerd": "#!/bin/sh\necho Docker version 25.0.5"},
	} {
		h := newSystemdHost(t, "28.0.0", etc)
		h.want(h.install(InstallOptions{Default: true}), "ERROR docker: ", reason)
		h.want(h.read()[dockerFile]+h.read()[dropInFile], "!csbx")
	}
}

func TestADockerWithNoSettingForBuilds(t *testing.T) {
	h := newSystemdHost(t, "24.0.7", files{dockerFile: `{"default-runtime": "csbx"}`})
	h.runDocker(buildSetting)
	h.want(h.install(InstallOptions{}), "host's kernel", "!ERROR")
	h.wantBuilds(Failed, "DOCKER_BUILDKIT=0")
	t.Setenv("DOCKER_BUILDKIT", "0")
	h.wantBuilds(Warning)

	h = newSystemdHost(t, "20.10.24", nil)
	h.want(h.install(InstallOptions{Default: true}), "host's kernel", "!ERROR")
	h.wantBuilds(Warning, "DOCKER_BUILDKIT=0")
	h.write(files{dockerFile: `{"default-runtime": "csbx", "features": {"buildkit": true}}`})
	h.wantBuilds(Failed)
}

func TestInstallSaysWhichProfileBuildsGet(t *testing.T) {
	h := newSystemdHost(t, "28.0.0", files{dockerFile: `{"default-runtime": "csbx-c-build"}`})
	h.want(h.install(InstallOptions{}), "without the profile or options of the runtime csbx-c-build", "!discards")
	h.write(files{settingsFile: h.read()[settingsFile] + "profile = 'c-build'\n"})
	h.want(h.install(InstallOptions{}), "holds for build steps too, and discards")
}

func TestTheOperatorsBuildSettingStays(t *testing.T) {
	const own = "[Service]\nEnvironment=" + buildSetting + "\n"
	h := newSystemdHost(t, "28.0.0", files{dropInFile: own})
	for _, options := range []InstallOptions{{Default: true}, {Undo: true}} {
		if h.want(h.install(options), "!ERROR"); h.read()[dropInFile] != own {
			t.Errorf("%+v made it %q", options, h.read()[dropInFile])
		}
	}
}

func TestBuildsUnderAnInitScript(t *testing.T) {
	const own = "#DOCKER_OPTS=\"--default-runtime=runc\"\n"
	h := newHost(t, "28.0.0", "/usr/bin", files{"etc/init.d/docker": "#!/bin/sh\n", "etc/default/docker": own})
	h.want(h.install(InstallOptions{Default: true}), "service docker restart", "!ERROR")
	h.want(h.read()["etc/default/docker"], "export DOCKER_BUILDKIT_RUNC_COMMAND\n")
	h.wantBuilds(Passed)
	if h.install(InstallOptions{Undo: true}); h.read()["etc/default/docker"] != own {
		t.Errorf("undo left %q", h.read()["etc/default/docker"])
	}
}

func TestAKilledInstallsDraftsAreRemoved(t *testing.T) {
	const draft = "etc/docker/.csbx-draft-123"
	h := newHost(t, "28.0.0", "/usr/bin", nil)
	for _, options := range []InstallOptions{{}, {Undo: true}} {
		h.write(files{draft: "{"})
		if h.install(options); h.read()[draft] != "" {
			t.Errorf("%+v left the draft", options)
		}
	}
}

func TestUndoKeepsPodmansDefault(t *testing.T) {
	h := newSystemdHost(t, "28.0.0", files{"etc/containers/containers.conf": "[engine]\nruntime = 'csbx-c-run'\n"})
	h.want(h.install(InstallOptions{Default: true}), "!ERROR")
	h.want(h.read()[podmanFile], "!runtime =")
	h.want(h.install(InstallOptions{Undo: true}), "ERROR podman: ", "containers.conf:2:1: the default runtime is csbx-c-run")
	h.want(h.read()[podmanFile], "csbx-c-run")
}
