<?xml version='1.0' encoding='utf-8'?>
<testsuites tests="1" failures="0" errors="0">
  <testsuite tests="1" failures="0" errors="0" name="robust-cusp attack">
    <testcase classname="attack" name="self-checks">
      <system-out>Verdict: no gate was set, and the self-checks leave no doubt
Verdict: no gate was set, and the self-checks leave no doubt
Each of baseline, cusp and dirichlet loses most of its accuracy under attack at the sizes tested. The attacker knows the weights, and may change each pixel by up to 11 of its 255 levels (L∞ ε = 0.043).
One seed speaks only of these networks. To compare the methods, add --seeds 5.
To train them against such attacks, add --adversarial-training 0.043.</system-out>
    </testcase>
  </testsuite>
</testsuites>
