# nginx serves mTLS, and is told to reload after each renewal. Enable the namespace `shop` first.
apiVersion: v1
kind: ConfigMap
metadata:
  name: nginx
  namespace: shop
data:
  nginx.conf: |
    daemon off;
    pid /tmp/nginx.pid;
    events {}
    http {
      access_log off;
      client_body_temp_path /tmp/body;
      proxy_temp_path /tmp/proxy;
      fastcgi_temp_path /tmp/fastcgi;
      uwsgi_temp_path /tmp/uwsgi;
      scgi_temp_path /tmp/scgi;
      server {
        listen 8443 ssl;
        ssl_certificate /etc/tls/tls.crt;
        ssl_certificate_key /etc/tls/tls.key;
        ssl_client_certificate /etc/tls/ca.crt;
        ssl_verify_client on;
        ssl_verify_depth 2;
        location / {
          return 200 "hello, $ssl_client_s_dn\n";
        }
      }
    }
---
apiVersion: v1
kind: Service
metadata:
  name: nginx
  namespace: shop
spec:
  selector:
    app: nginx
  ports:
    - port: 8443
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nginx
  namespace: shop
spec:
  selector:
    matchLabels:
      app: nginx
  template:
    metadata:
      labels:
        app: nginx
      annotations:
        autocert.step.sm/name: nginx.shop.svc
        gatehouse.dev/mount-path: /etc/tls
        gatehouse.dev/cert-file: tls.crt
        gatehouse.dev/key-file: tls.key
        gatehouse.dev/roots-file: ca.crt
        gatehouse.dev/reload-process: nginx
        gatehouse.dev/verify-port: "8443"
    spec:
      # So that the agent can signal the server.
      shareProcessNamespace: true
      securityContext:
        runAsUser: 101
      containers:
        - name: app
          image: nginx:stable
          command: [nginx, -e, stderr, -c, /config/nginx.conf]
          volumeMounts:
            - {name: config, mountPath: /config}
      volumes:
        - name: config
          configMap:
            name: nginx
