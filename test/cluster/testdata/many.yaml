apiVersion: batch/v1
kind: Job
metadata: {name: many}
spec:
  completions: 20
  parallelism: 4
  completionMode: Indexed
  backoffLimit: 0
  template:
    spec:
      runtimeClassName: csbx-c-run
      restartPolicy: Never
      containers:
        - name: one
          image: images.test/busybox:1
          command: [echo, $(JOB_COMPLETION_INDEX)]
          resources: {limits: {memory: 128Mi}}
