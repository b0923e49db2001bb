# The installer's image, and its tests in a real Kubernetes.

.PHONY: image test-cluster setup-cluster

image: notices
	@test/packaging/image '$(DIST)' '$(IMAGE)' '$(FIRECRACKER_DIR)'

$(CACHE)/engines/kubernetes:
	@$(CACHED) $@ test/cluster/fetch-kubernetes

$(CACHE)/engines/registry: | packages
	@$(CACHED) $@ test/engines/unpack-debian bookworm docker-registry

setup-cluster: setup image $(addprefix $(CACHE)/engines/,trixie kubernetes registry)
	@test/setup/packages openssl

test-cluster: setup-cluster
	@TEST_TIMEOUT=3h test/lab/vm-tests '$(FIRECRACKER_DIR)' '$(value RUN)' ./test/cluster
