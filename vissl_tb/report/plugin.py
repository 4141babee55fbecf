"""The entry point of TensorBoard's tab "Jobs".

TensorBoard imports this at every start, and would not start if that failed. So this file is tiny, and the
rest is imported at the first request.
"""

from functools import cached_property
from typing import Any

from tensorboard.plugins import base_plugin


class JobsPlugin(base_plugin.TBPlugin):  # type: ignore[misc]
    plugin_name = "vissl_tb"

    def __init__(self, context: Any) -> None:
        self._context = context

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(es_module_path="/tab.js", tab_name="Jobs", disable_reload=True)

    def get_plugin_apps(self) -> dict[str, Any]:
        return {
            "/tab.js": lambda *request: self._tab.serve_script(*request),
            "/jobs": lambda *request: self._tab.serve_jobs(*request),
        }

    def is_active(self) -> bool:
        try:
            return bool(self._tab.has_our_logs())
        except Exception:  # it would break the list of all tabs
            return False

    @cached_property
    def _tab(self) -> Any:
        from vissl_tb.report.tab import JobsTab

        return JobsTab(self._context.logdir or "", getattr(self._context.flags, "logdir_spec", "") or "")
