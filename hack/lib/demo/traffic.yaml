# Two pods that keep making mTLS connections, each with the files that they have at that moment. They take turns on two
# ports, so that the client never meets a listener that is about to close.
apiVersion: v1
kind: Pod
metadata:
  name: listener
  labels: {app: traffic, role: listener}
  annotations: {autocert.step.sm/name: listener.mtls.svc}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: app
      image: localhost/busybox:test
      workingDir: /var/run/autocert.step.sm
      command:
        - sh
        - -c
        - |
          serve() {
            now=$(readlink ..data)
            openssl s_server -accept $1 -naccept 1 -rev -quiet -Verify 2 -verify_return_error \
              -cert $now/site.crt -cert_chain $now/site.crt -key $now/site.key -CAfile $now/root.crt
          }
          while true; do for port in 8443 8444; do until serve $port; do sleep 0.1; done; done; done
---
apiVersion: v1
kind: Service
metadata:
  name: listener
spec:
  selector: {role: listener}
  ports: [{name: first, port: 8443}, {name: second, port: 8444}]
---
apiVersion: v1
kind: Pod
metadata:
  name: caller
  labels: {app: traffic}
  annotations: {autocert.step.sm/name: caller.mtls.svc}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: app
      image: localhost/busybox:test
      workingDir: /var/run/autocert.step.sm
      command:
        - sh
        - -c
        - |
          call() {
            now=$(readlink ..data)
            printf 'hello\nCLOSE\n' | timeout 5 openssl s_client -connect listener.mtls.svc:$1 -ign_eof \
              -verify_return_error -verify_hostname listener.mtls.svc \
              -cert $now/site.crt -cert_chain $now/site.crt -key $now/site.key -CAfile $now/root.crt 2>&1
          }
          while true; do for port in 8443 8444; do
            until sleep 0.2; out=$(call $port); echo "$out" | grep -q CONNECTED; do :; done
            if echo "$out" | grep -q olleh; then echo "ok under $(echo "$out" | sed -n 's/^depth=2 CN *= *//p')"; else echo FAILED; fi
          done; done
