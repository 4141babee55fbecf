"""The alert `user`, which a program raises with `hook.alert`."""

import time

from vissl_tb.common.reporting import WarningReporter
from vissl_tb.health.context import HealthCheck, HealthContext, RankReport

_WINDOW_SEC = 600
_MOST_IN_A_WINDOW = 25


class AlertLimiter:
    """Keeps a call at every step from flooding the log, or a phone."""

    def __init__(self, reporter: WarningReporter) -> None:
        self._reporter = reporter
        self._recent: dict[object, float] = {}  # when each alert was let through

    def admits(self, alert: object) -> bool:
        now = time.monotonic()
        self._recent = {key: at for key, at in self._recent.items() if now - at < _WINDOW_SEC}
        if alert in self._recent:
            return False
        if len(self._recent) >= _MOST_IN_A_WINDOW:
            message = (
                f"dropping alerts, as there were {_MOST_IN_A_WINDOW} in ten minutes; call hook.alert less"
            )
            self._reporter.warn("many alerts", message)
            return False
        self._recent[alert] = now
        return True


class UserAlerts(HealthCheck):
    """Writes each message as an alert. Each rank limits its own, and this limits those of all ranks."""

    def __init__(self, context: HealthContext) -> None:
        super().__init__(context)
        self._limiter = AlertLimiter(context.reporter)

    def on_report(self, rank: int, report: RankReport) -> None:
        if report.kind == "user" and self._limiter.admits((rank, report.summary)):
            self.context.alert("user", report.step, [rank], report.summary)
