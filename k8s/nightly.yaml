# Each night, qualifies the latest DeepSpeed and transformers against the image that you train in. It needs rbac.yaml
# and volume.yaml, and a way to your package index. The Job fails unless the answer is "qualified".
# The report is in its log, and the run's folder is under nightly/ on the claim.
apiVersion: v1
kind: ConfigMap
metadata:
  name: qualify-site
data:
  nightly.yaml: |
    device: cuda
    procs_per_node: 8
    k8s:
      claim: qualify
      keep_models: true
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: qualify-latest
spec:
  schedule: "0 2 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      activeDeadlineSeconds: 82800 # so that a night in the queue does not hold up the next
      backoffLimit: 3 # a new pod resumes the same run
      podFailurePolicy:
        rules:
          - {action: FailJob, onExitCodes: {operator: In, values: [1, 2]}} # a verdict, or a mistake in these settings
      template:
        spec:
          restartPolicy: Never
          serviceAccountName: qualify
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            fsGroup: 65532
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: qualify
              image: registry.example.org/my-team/qualify:latest # built from docker/controller.Dockerfile
              args:
                - +sweep=release
                - launcher=k8s
                - site=nightly
                - --config-dir=/etc/qualify
                # By digest, so that this pod needs no login to the registry.
                - baseline.image=registry.example.org/my-team/training@sha256:0000000000000000000000000000000000000000000000000000000000000000
                - candidate.deepspeed=latest
                - candidate.transformers=latest
                - allow_same=true # on a night with nothing new
                - out=/claim/nightly/$(JOB)
              env:
                - {name: JOB, valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}}
                - {name: HOME, value: /tmp}
              resources:
                requests: {cpu: 500m, memory: 2Gi}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: claim, mountPath: /claim}
                - {name: site, mountPath: /etc/qualify/site}
          volumes:
            - {name: claim, persistentVolumeClaim: {claimName: qualify}}
            - {name: site, configMap: {name: qualify-site}}
