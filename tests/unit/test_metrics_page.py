"""Rendering is put off until a scrape is due, and no scrape can tell."""

import asyncio
from unittest.mock import Mock

import pytest

from gpu_health.model.facts import Facts
from gpu_health.model.policy import Policy
from gpu_health.model.snapshot import Snapshot
from gpu_health.outputs import samples
from gpu_health.outputs.exposition import TEXT
from gpu_health.verdict.judge import judge
from gpu_health.web.metrics_page import MetricsPage, ScrapePredictor

PLAIN = (TEXT, False)


def snapshot(unix):
    return Snapshot(Facts(), judge(Facts(), Policy(), 0), 0, unix, True)


@pytest.mark.parametrize(
    ("scrapes", "due"),
    [([], 0), ([100], 115), ([100, 160, 220], 280), ([100, 103, 115, 118, 130], 133), ([0, 1, 31, 61, 91, 121], 151)],
    ids=["none", "one", "regular", "two scrapers", "a stray one is forgotten"],
)
def test_when_the_next_scrape_is_due(scrapes, due):
    rhythm = ScrapePredictor()
    for at in scrapes:
        rhythm.scraped(at)
    assert rhythm.next_due == due


def after_one_scrape(scenario):
    async def run():
        page = MetricsPage(demo=False, with_dcgm=False)
        page.publish(snapshot(1))
        page.scrape(PLAIN)
        scenario(page)

    asyncio.run(run())


def test_early_scrape_gets_the_latest_snapshot_and_no_other_is_rendered(monkeypatch):
    def scenario(page):
        monkeypatch.setattr(samples, "groups", groups := Mock(wraps=samples.groups))
        page.publish(snapshot(2))
        page.publish(snapshot(3))
        assert b"\ngpu_exporter_snapshot_timestamp_seconds 3.0\n" in page.scrape(PLAIN)
        assert groups.call_count == 1

    after_one_scrape(scenario)


def test_bug_in_a_later_rendering_reaches_the_publisher(monkeypatch):
    def scenario(page):
        page.publish(snapshot(2))
        with monkeypatch.context() as patch, pytest.raises(KeyError):
            patch.setattr(samples, "groups", Mock(side_effect=KeyError))
            page.scrape(PLAIN)
        with pytest.raises(KeyError):
            page.publish(snapshot(3))

    after_one_scrape(scenario)
