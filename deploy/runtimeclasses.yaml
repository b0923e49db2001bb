# A pod that names one of these runs in a microVM, on a node where csbx is ready.
# docs/reference/kubernetes.md explains the overhead.
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata: {name: csbx}
handler: csbx
scheduling:
  nodeSelector: {io.csbx.state: ready}
overhead:
  podFixed: {memory: 320Mi, cpu: 250m}
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata: {name: csbx-c-build}
handler: csbx-c-build
scheduling:
  nodeSelector: {io.csbx.state: ready}
overhead:
  podFixed: {memory: 320Mi, cpu: 250m}
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata: {name: csbx-c-run}
handler: csbx-c-run
scheduling:
  nodeSelector: {io.csbx.state: ready}
overhead:
  podFixed: {memory: 320Mi, cpu: 250m}
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata: {name: csbx-c-debug}
handler: csbx-c-debug
scheduling:
  nodeSelector: {io.csbx.state: ready}
overhead:
  podFixed: {memory: 320Mi, cpu: 250m}
