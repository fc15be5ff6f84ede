# Two pods of eight GPUs, with no operator. Set the image, and the claim that holds the checkpoints.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  # A headless service gives each pod a name: train-0.train, train-1.train.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      # Longer than --grace, so that the ranks can save when a pod is evicted.
      terminationGracePeriodSeconds: 150
      containers:
        - name: train
          image: my-image
          command: [isotrain, launch, --layout, zero=3, --max-restarts, "3", train.py]
          env:
            - {name: PET_NNODES, value: "2"}
            - {name: PET_MASTER_ADDR, value: train-0.train}
            - {name: PET_MASTER_PORT, value: "29400"}
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: runs, mountPath: /runs}
            # NCCL needs more shared memory than a container's default.
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: runs, persistentVolumeClaim: {claimName: runs}}
        - {name: shm, emptyDir: {medium: Memory}}
