"""What a request may ask for when the decode groups' KV pools hold 100 and 400 tokens."""

import time

import pytest

from kvbaton.common.model.files import ModelFiles
from kvbaton.common.sandbox.pool import Sandbox
from kvbaton.common.settings import RoutingSettings
from kvbaton.protos.v1.router_pb2 import GenerateRequest, ResumeRequest
from kvbaton.router.requests.admission import Admission
from kvbaton.router.requests.dispatcher import can_decode
from kvbaton.router.requests.records import whole_record
from kvbaton.router.requests.timings import RequestTimes
from kvbaton.router.text.tokenizer import Tokenizer
from kvbaton.simulation.sandbox import InlineWorker
from tests.support.registry import simulated_registry

TIMES = RequestTimes(time.monotonic, 0)


@pytest.fixture
def pool():
    return simulated_registry(0, 2, max_model_lens=(100, 400)).decode


@pytest.fixture
def admission(tiny, pool):
    tokenizer = Tokenizer.open(ModelFiles.open(str(tiny())), 8192)
    return Admission(RoutingSettings(model="m"), tokenizer, Sandbox(InlineWorker(tokenizer)), pool)


def call(prompt_tokens, **sampling):
    return GenerateRequest(tokens={"ids": [7] * prompt_tokens}, sampling=sampling)


@pytest.mark.parametrize(
    ("prompt_tokens", "sampling", "expected"),
    [(10, {}, 90), (90, {}, 310), (300, {}, 100), (10, {"max_tokens": 390}, 390)],
)
async def test_default_max_tokens_fits_the_smallest_pool_with_room(
    admission, prompt_tokens, sampling, expected
):
    request = await admission.admit("", call(prompt_tokens, **sampling), TIMES)
    assert request.sampling.max_tokens == expected


@pytest.mark.parametrize(("num_received", "expected"), [(0, 90), (90, 90), (91, 390)])
async def test_a_resume_with_no_record_gets_the_same_default(admission, num_received, expected):
    resume = ResumeRequest(request_id="a", request=call(10, seed=1), received=[{"ids": [7] * num_received}])
    request = await admission.admit_resumed("", resume, None, TIMES)
    assert request.sampling.max_tokens == expected


async def test_a_prompt_that_is_only_scored_needs_room_for_one_token(admission, pool):
    request = await admission.admit("", call(100, echo=True, max_tokens=0), TIMES)
    assert [can_decode(request, group) for group in pool.ready] == [False, True]


async def test_a_resume_echoes_the_prompt_as_it_was_written(admission):
    first = await admission.admit("", GenerateRequest(text="<s>a", sampling={"echo": True}), TIMES)
    resumed = await admission.admit_resumed("", ResumeRequest(request_id="a"), whole_record(first), TIMES)
    assert resumed.echo == "<s>a"
