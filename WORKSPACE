# Bazel 7. Nothing is downloaded: each repository is found locally. See docs/guide/install.md.
workspace(name = "jax_ep")

load("//bazel:builtin_rules.bzl", "builtin_rules")
load("//bazel:repositories.bzl", "jax_ep_repositories")

builtin_rules()

jax_ep_repositories()
