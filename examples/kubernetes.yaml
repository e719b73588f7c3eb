# kubectl apply -f examples/kubernetes.yaml
# Two pods of four GPUs, under torchrun. See docs/launching.md.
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
  template:
    spec:
      subdomain: anyrank
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      containers:
        - name: train
          image: YOUR_IMAGE  # With anyrank[s3] installed.
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=4
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=anyrank-0.anyrank
            - --master-port=29500
            - -m
            - trainers.biggan
            - --run-dir=s3://YOUR_BUCKET/biggan
          env:
            # Declared here, because a command can only use variables that precede it.
            - name: JOB_COMPLETION_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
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
