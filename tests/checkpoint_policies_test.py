# Copyright 2026 The JAX Authors.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     https://www.apache.org/licenses/LICENSE-2.0
#
# Unless required by applicable law or agreed to in writing, software
# distributed under the License is distributed on an "AS IS" BASIS,
# WITHOUT WARRANTIES OR CONDITIONS OF ANY KIND, either express or implied.
# See the License for the specific language governing permissions and
# limitations under the License.

import copy
import pickle

from absl.testing import absltest, parameterized
import hypothesis as hp
import hypothesis.strategies as st
import numpy as np

import jax
from jax._src import test_util as jtu
from jax.ad_checkpoint import (
    Offloadable, Recompute, Saveable, checkpoint_name, name_p)
import jax.numpy as jnp

jax.config.parse_flags_with_absl()

policies = jax.checkpoint_policies
TO_HOST = Offloadable("device", "pinned_host")


def offload(names, dst="pinned_host"):
  return policies.save_and_offload_only_these_names(
      names_which_can_be_saved=[], names_which_can_be_offloaded=names,
      offload_src="device", offload_dst=dst)


def wave(x):
  return jnp.sin(checkpoint_name(jnp.sin(x), "act"))


BUILDERS = (
    lambda: policies.dots_saveable,
    lambda: policies.save_only_these_names("act", "other"),
    lambda: policies.save_any_names_but_these("other"),
    lambda: policies.save_anything_except_these_names("other"),
    lambda: offload(["act"]),
    lambda: policies.offload_dot_with_no_batch_dims("device", "pinned_host"),
    lambda: policies.save_from_both_policies(
        policies.dots_saveable, policies.save_only_these_names("act")))


@hp.settings(derandomize=True, deadline=None, database=None)
@hp.given(st.lists(st.sampled_from([True, False, Saveable, Recompute, TO_HOST,
                                    np.True_]), min_size=2, max_size=4))
def check_strongest_answer_wins(answers):
  policy = policies.nothing_saveable
  for answer in answers:
    policy = policies.save_from_both_policies(
        policy, lambda *_, answer=answer, **__: answer)
  saved = any(a is not False and a is not Recompute for a in answers)
  offloaded = any(a is TO_HOST for a in answers)
  assert policy(name_p, name="act") == (TO_HOST if offloaded else saved)


@jtu.with_config(jax_remat3=False)
class CheckpointPoliciesTest(jtu.JaxTestCase):

  @parameterized.parameters(*BUILDERS)
  def test_policy_is_a_value(self, build):
    policy = build()
    self.assertLen({policy, build(), pickle.loads(pickle.dumps(policy)),
                    copy.deepcopy(policy)}, 1)
    self.assertEqual(eval(repr(policy), dict(vars(policies))), policy)
    self.assertEqual(sum(other() == policy for other in BUILDERS), 1)

  @parameterized.parameters(*BUILDERS)
  def test_building_a_policy_causes_no_retrace(self, build):
    traces = []
    @jax.jit(static_argnums=1)
    def step(x, policy):
      traces.append(1)
      return jax.grad(jax.checkpoint(wave, policy=policy))(x)
    for _ in range(2):
      self.assertAllClose(step(1., build()), jax.grad(wave)(1.))
    self.assertLen(traces, 1)

  def test_strongest_answer_wins(self):
    check_strongest_answer_wins()

  def test_offloading_wins_over_saving_everything(self):
    policy = policies.save_from_both_policies(policies.everything_saveable,
                                              offload("act"))
    self.assertEqual(policy(name_p, name="act"), TO_HOST)
    self.assertTrue(policy(name_p, name="other"))

  @parameterized.parameters(list, tuple, set, iter)
  def test_names_in_a_container(self, container):
    policy = policies.save_only_these_names(container(["act", "other"]))
    self.assertEqual([policy(name_p, name=n) for n in ("act", "a")],
                     [True, False])

  def test_bare_string_is_one_name(self):
    self.assertEqual(offload("act"), offload(["act"]))

  def test_tuple_can_still_be_a_name(self):
    for name in ("layer", "act"), ("layer", 1):
      self.assertTrue(policies.save_only_these_names(name)(name_p, name=name))

  @parameterized.parameters("unpinned_host", jax.memory.Space.Host)
  def test_other_spellings_of_host(self, dst):
    self.assertEqual(offload("act", dst), offload("act"))

  def test_misspelt_memory_kind(self):
    with self.assertRaisesRegex(ValueError, "offload_dst.*pinned_hots"):
      offload("act", "pinned_hots")
    custom = lambda *_, **__: Offloadable("device", "pinned_hots")
    with self.assertRaisesRegex(ValueError, "dst.*pinned_hots"):
      jax.grad(jax.checkpoint(wave, policy=custom))(1.)

  @parameterized.parameters(
      ("dots_saveable", "checkpoint_policies.dots_saveable"),
      (policies.save_only_these_names, "Call it"))
  def test_mistaken_policy(self, policy, hint):
    with self.assertRaisesRegex(TypeError, f"`policy` argument.*{hint}"):
      jax.checkpoint(wave, policy=policy)
    with self.assertRaisesRegex(TypeError, f"`policy_2` argument.*{hint}"):
      policies.save_from_both_policies(policies.dots_saveable, policy)

  def test_offloadable_class_as_an_answer(self):
    with self.assertRaisesRegex(TypeError, "instantiated"):
      jax.grad(jax.checkpoint(wave, policy=lambda *_, **__: Offloadable))(1.)


@jtu.with_config(jax_remat3=True)
class CheckpointPoliciesRemat3Test(CheckpointPoliciesTest):
  pass


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
