# csbx-install runs on the nodes with io.csbx.install=true, and csbx-remove on those
# with io.csbx.install=false. Deleting their pods changes nothing on a node.
# `make image IMAGE=NAME` copies deploy/ to dist/deploy/, with that image.
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: csbx-install, namespace: kube-system}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: csbx-install}
  template:
    metadata:
      labels: {app.kubernetes.io/name: csbx-install}
      annotations: {kubectl.kubernetes.io/default-container: install}
    spec:
      nodeSelector: {io.csbx.install: "true", kubernetes.io/os: linux, kubernetes.io/arch: amd64}
      tolerations: [{operator: Exists}]
      serviceAccountName: csbx
      hostPID: true
      hostNetwork: true
      # Time to finish a restart of containerd, and to take it back.
      terminationGracePeriodSeconds: 900
      initContainers:
        - name: install
          image: csbx.invalid/csbx:local
          imagePullPolicy: IfNotPresent
          args: [install, --download, --node=$(NODE), --pod=$(POD)]
          securityContext: {privileged: true}
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            - {name: CSBX_NODE_SETTINGS, valueFrom: {configMapKeyRef: {name: csbx, key: config.toml, optional: true}}}
            - {name: CSBX_FIRECRACKER_URL, valueFrom: {configMapKeyRef: {name: csbx, key: firecracker-url, optional: true}}}
            - {name: CSBX_FIRECRACKER_VERSION, valueFrom: {configMapKeyRef: {name: csbx, key: firecracker-version, optional: true}}}
            - {name: CSBX_FIRECRACKER_SHA256, valueFrom: {configMapKeyRef: {name: csbx, key: firecracker-sha256, optional: true}}}
      containers:
        - name: idle
          image: csbx.invalid/csbx:local
          imagePullPolicy: IfNotPresent
          args: [install, --idle]
          resources:
            requests: {cpu: 1m, memory: 16Mi}
          securityContext:
            runAsUser: 65535
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: csbx-remove, namespace: kube-system}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: csbx-remove}
  template:
    metadata:
      labels: {app.kubernetes.io/name: csbx-remove}
      annotations: {kubectl.kubernetes.io/default-container: remove}
    spec:
      nodeSelector: {io.csbx.install: "false", kubernetes.io/os: linux, kubernetes.io/arch: amd64}
      tolerations: [{operator: Exists}]
      serviceAccountName: csbx
      hostPID: true
      hostNetwork: true
      # Time to finish a restart of containerd, and to take it back.
      terminationGracePeriodSeconds: 900
      initContainers:
        - name: remove
          image: csbx.invalid/csbx:local
          imagePullPolicy: IfNotPresent
          args: [install, --undo, --node=$(NODE), --pod=$(POD)]
          securityContext: {privileged: true}
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
      containers:
        - name: idle
          image: csbx.invalid/csbx:local
          imagePullPolicy: IfNotPresent
          args: [install, --idle]
          resources:
            requests: {cpu: 1m, memory: 16Mi}
          securityContext:
            runAsUser: 65535
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
