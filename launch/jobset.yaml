# One JAX world: the trainer, or one rollout host. gke.py fills in the values, as JSON.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: $name
  labels:
    app.kubernetes.io/instance: $instance
  annotations: $placement
spec:
  failurePolicy:
    maxRestarts: $max_restarts
    restartStrategy: BlockingRecreate  # or a new slice could join the old coordinator
    rules:
      - name: preempted
        action: RestartJobSetAndIgnoreMaxRestarts
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: slice
      replicas: $slices
      template:
        spec:
          completionMode: Indexed
          completions: $machines
          parallelism: $machines
          backoffLimit: 0  # a process cannot rejoin its world
          # Only preemptions match. Other failures have the reason BackoffLimitExceeded, and are counted.
          podFailurePolicy:
            rules:
              - action: FailJob
                onPodConditions:
                  - {type: DisruptionTarget, status: "True"}
              # The pods that were not disrupted stop too, and may do so first.
              - action: FailJob
                onExitCodes: {containerName: swe17, operator: In, values: $interrupted}
          template:
            metadata:
              annotations: $sidecar
            spec:
              # No hostNetwork: it would bypass Workload Identity.
              serviceAccountName: $service_account
              restartPolicy: Never
              terminationGracePeriodSeconds: $grace_s
              nodeSelector:
                cloud.google.com/gke-tpu-accelerator: $accelerator
                cloud.google.com/gke-tpu-topology: $topology
              containers:
                - name: swe17
                  image: $image
                  imagePullPolicy: Always  # or nodes could hold different builds of one tag
                  args: $args
                  env: $env
                  securityContext:
                    privileged: true  # bubblewrap needs an unmasked /proc: see launch/README.md
                  resources:
                    limits:
                      google.com/tpu: $chips
                  volumeMounts: $mounts
              volumes: $volumes
