"""Progress bars, on standard error. TQDM_DISABLE=1 turns them off."""

from tqdm import tqdm


class Bar(tqdm):
    monitor_interval = 0  # tqdm's watchdog thread would outlive the engine
