"""The main paths again, in the system's own Firefox, driven over WebDriver BiDi."""

import pytest

from . import test_batches, test_curation, test_pages, test_player, test_values
from .conftest import find


@pytest.fixture(scope="module")
def browser(playwright):
    program = find("FIREFOX", ["firefox-esr", "firefox"])
    # It resolves no names, so it cannot reach its makers' servers.
    settings = {"executable_path": program, "firefox_user_prefs": {"network.dns.disabled": True}}
    return playwright.firefox.launch(channel="moz-firefox", **settings)


test_the_overview = test_pages.test_the_overview_gives_sizes_waits_plots_and_the_schema
test_the_table = test_pages.test_the_table_sorts_filters_and_pages_by_keyboard
test_the_player = test_player.test_keys_scrubber_charts_and_url_share_one_step
test_following = test_player.test_a_running_episode_is_followed_as_it_grows_and_is_trimmed
test_a_robot = test_player.test_a_robots_episode_has_its_text_jpeg_about_and_neighbours
test_depth = test_values.test_depth_and_masks_show_their_detail_in_a_range_that_stays
test_a_batch = test_batches.test_the_film_strip_marks_the_joins_and_spends_no_credit
test_marking = test_curation.test_one_key_marks_an_episode_and_goes_to_the_next_of_the_list
