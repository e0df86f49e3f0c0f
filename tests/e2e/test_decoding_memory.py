import subprocess
import sys

import pytest

from nerp.images.memory_budget import LIMIT_BYTES

CREATE_SCRIPT = """
from PIL import Image

Image.new("RGBA", (14_000, 14_000), "#ff000080").save("large.png", compress_level=1)
"""
DECODE_SCRIPT = """
from concurrent.futures import ThreadPoolExecutor

from nerp.images.decode import Preprocess, decode_image

with ThreadPoolExecutor(4) as pool:
    images = list(pool.map(lambda _: decode_image("large.png", Preprocess((32, 32))), range(4)))
print({tuple(pixels[0, 0].tolist()) for pixels in images})
# The peak in KiB. getrusage would include the parent's.
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/status")
def test_concurrent_196_megapixel_decodes_stay_within_budget():
    subprocess.run([sys.executable, "-c", CREATE_SCRIPT], check=True)
    colors, peak_kibibytes = subprocess.check_output([sys.executable, "-c", DECODE_SCRIPT], text=True).splitlines()
    assert colors == "{(255, 127, 127)}"
    assert int(peak_kibibytes) << 10 < LIMIT_BYTES
