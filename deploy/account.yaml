# The installer's pods may set one label, on their own node. RBAC cannot say that,
# so the admission policy does.
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: csbx, namespace: kube-system}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: csbx}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE]}
  matchConditions:
    - name: installer
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:csbx'
  validations:
    - message: csbx's installer may change only its own node
      expression: object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
    - message: csbx's installer may change only the label io.csbx.state
      expression: >-
        object.spec == oldObject.spec &&
        object.metadata.?annotations == oldObject.metadata.?annotations &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        [object, oldObject].all(node, node.metadata.labels.all(key,
          key == 'io.csbx.state' || object.metadata.labels[?key] == oldObject.metadata.labels[?key]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: csbx}
spec: {policyName: csbx, validationActions: [Deny]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: csbx}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: csbx}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: csbx}
subjects:
  - {kind: ServiceAccount, name: csbx, namespace: kube-system}
