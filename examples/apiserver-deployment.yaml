# The outline of a hosted API server, for `gatehouse apiserver-config --deployment-file`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kube-apiserver
spec:
  selector:
    matchLabels:
      app: kube-apiserver
  template:
    metadata:
      labels:
        app: kube-apiserver
    spec:
      containers:
        - name: tunnel
          image: registry.example.com/tunnel:1.0
        - name: kube-apiserver
          image: registry.example.com/kube-apiserver:v1.34.3
          command:
            - kube-apiserver
            - --etcd-servers=https://etcd:2379
            - --enable-admission-plugins=NodeRestriction
