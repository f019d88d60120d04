"""The reconcile pass, which the watcher, timers and the server all run."""
