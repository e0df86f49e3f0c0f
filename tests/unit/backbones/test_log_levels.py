import logging

from nerp.backbones.log_levels import suppress_log_warnings


def test_log_level_is_restored(caplog):
    logger = logging.getLogger("library")
    with suppress_log_warnings("library"):
        logger.warning("suppressed")
    logger.warning("emitted")
    assert caplog.messages == ["emitted"]
    assert logger.level == logging.NOTSET
