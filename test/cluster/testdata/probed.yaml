apiVersion: v1
kind: Pod
metadata: {name: probed}
spec:
  runtimeClassName: csbx-c-build
  terminationGracePeriodSeconds: 1
  containers:
    - name: probed
      image: images.test/busybox:1
      command: [sh, -c, "touch /tmp/ready /tmp/alive; exec httpd -f -p 8080 -h /tmp"]
      resources: {limits: {memory: 128Mi}}
      startupProbe: {httpGet: {port: 8080, path: /alive}, periodSeconds: 2, timeoutSeconds: 60, failureThreshold: 300}
      readinessProbe: {httpGet: {port: 8080, path: /ready}, periodSeconds: 2, timeoutSeconds: 60}
      livenessProbe: {httpGet: {port: 8080, path: /alive}, periodSeconds: 2, timeoutSeconds: 60}
