# What --sandbox.kind=kubernetes needs: kubectl apply -f launch/sandboxes.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: swe17-sandboxes
  labels:
    # So that the right to make pods here gives no way onto a node.
    pod-security.kubernetes.io/enforce: baseline
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: swe17, namespace: swe17-sandboxes}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, patch, delete, deletecollection]  # patch gives a verifier the network
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create, get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: swe17, namespace: swe17-sandboxes}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: swe17}
subjects:
  - {kind: ServiceAccount, name: swe17, namespace: default}  # as gke.py makes it by default
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: nothing, namespace: swe17-sandboxes}
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
# With --sandbox.network: DNS and public addresses, but not the cluster, your network or the metadata server.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: internet, namespace: swe17-sandboxes}
spec:
  podSelector:
    matchLabels: {swe17/network: "on"}
  policyTypes: [Egress]
  egress:
    - ports: [{protocol: UDP, port: 53}, {protocol: TCP, port: 53}]
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
