# kubectl apply -f examples/kubernetes.yaml
# Two pods of four GPUs, for Kubernetes 1.31 or later. See docs/launching.md.
apiVersion: v1
kind: Service
metadata:
  name: anyrank
spec:
  clusterIP: None  # Gives each pod a name in DNS.
  publishNotReadyAddresses: true
  selector:
    job-name: anyrank
---
apiVersion: batch/v1
kind: Job
metadata:
  name: anyrank
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 20  # After a failure every pod ends, and all are replaced.
  podFailurePolicy:  # The first rule that matches decides.
    rules:
      - action: FailJob  # Refused, or ended by `anyrank stop`.
        onExitCodes: {containerName: train, operator: In, values: [2, 75]}
      - action: Ignore  # Evicted or preempted.
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      - action: Ignore  # Saved and stopped, because another pod was.
        onExitCodes: {containerName: train, operator: In, values: [143]}
  template:
    spec:
      subdomain: anyrank
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      containers:
        - name: train
          image: YOUR_IMAGE  # With anyrank[s3] installed.
          command:
            - anyrank
            - run
            - biggan
            - --nnodes=2
            - --rdzv-endpoint=anyrank-0.anyrank:29400
            - --max-restarts=0
            - --signal-status=143
            - --run-dir=s3://YOUR_BUCKET/biggan
          env:
            # So that new pods count as a restart of this job, and do not undo `anyrank stop`.
            - name: ANYRANK_JOB_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
          envFrom:
            - secretRef:
                name: bucket-keys  # AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY
          resources:
            requests: {cpu: 16, memory: 128Gi}
            limits: {nvidia.com/gpu: 4}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        # NCCL and loaders need more than the default 64 MB.
        - name: shared-memory
          emptyDir: {medium: Memory}
