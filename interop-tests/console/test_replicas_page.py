"""Tests of the console's Replicas page, which the browser loads through a follower."""

import pytest

pytestmark = pytest.mark.xdist_group("console")


@pytest.fixture
def broker(group):
    return group.by_role()[1]


def row(replica) -> str:
    return f"main tr:has-text('{replica.address}')"


def test_the_page_shows_each_role_and_follows_a_change_of_leader(page, group, broker):
    leader, _, other = group.by_role()
    page.go("/")
    page.click("nav a:text-is('Replicas')")
    assert page.run("location.pathname") == "/replicas"
    page.wait_for(row(leader), "leader")
    for follower in (broker, other):
        page.wait_for(row(follower), "follower")

    group.move_leader(other)
    page.update_now()
    page.wait_for(row(leader), "follower")
    page.wait_for(row(other), "leader")
    assert [text for text in page.texts(row(other)) if "follower" in text.lower()] == []
