apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: v1
kind: Pod
metadata: {name: web, labels: {app: web}}
spec:
  runtimeClassName: csbx
  terminationGracePeriodSeconds: 1
  containers:
    - name: web
      image: images.test/busybox:1
      command: [sh, -c, "cp /proc/sys/kernel/random/boot_id /tmp; exec httpd -f -p 8080 -h /tmp"]
      resources: {limits: {memory: 128Mi}}
      startupProbe: {exec: {command: ["true"]}, timeoutSeconds: 600}
      readinessProbe: {httpGet: {port: 8080, path: /boot_id}, timeoutSeconds: 600}
