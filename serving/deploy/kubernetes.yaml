# Build the Dockerfile beside this file, push it, and name it as the image. The claim "models" holds an export's
# base path in its folder "model", and must be readable from several nodes.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bert-tf
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: bert-tf}
  template:
    metadata:
      labels: {app: bert-tf}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8501"
        prometheus.io/path: /monitoring/prometheus/metrics
    spec:
      terminationGracePeriodSeconds: 45
      shareProcessNamespace: true  # As process 1, the server would ignore SIGTERM.
      nodeSelector: {kubernetes.io/arch: amd64}
      automountServiceAccountToken: false
      containers:
        - name: serving
          image: bert-tf-serving
          # TensorFlow would count the node's cores, not the pod's. A REST request holds a thread while it waits.
          args: [--tensorflow_intra_op_parallelism=4, --rest_api_num_threads=64]
          resources:  # BERT-Base, twice over while a new version loads.
            requests: {cpu: "4", memory: 4Gi}
            limits: {memory: 4Gi}
          ports:
            - {name: grpc, containerPort: 8500}
            - {name: rest, containerPort: 8501}
          # Status answers 200 in any state, but metadata only once a version is loaded and warm.
          startupProbe:
            httpGet: {path: /v1/models/model/metadata, port: rest}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /v1/models/model/metadata, port: rest}
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 8500}
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:  # TF Serving does not drain, so its requests must end before it gets SIGTERM.
              exec: {command: [sleep, "35"]}
          securityContext:
            allowPrivilegeEscalation: false
            runAsNonRoot: true
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
---
apiVersion: v1
kind: Service
metadata:
  name: bert-tf
spec:
  selector: {app: bert-tf}
  ports:
    - {name: grpc, port: 8500, targetPort: grpc}
    - {name: rest, port: 8501, targetPort: rest}
