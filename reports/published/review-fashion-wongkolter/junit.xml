<?xml version='1.0' encoding='utf-8'?>
<testsuites tests="1" failures="0" errors="0">
  <testsuite tests="1" failures="0" errors="0" name="robust-cusp review">
    <testcase classname="fashion-wongkolter" name="--fail-under 0.5">
      <system-out>fashion-wongkolter passes --fail-under 0.5: worst-case accuracy is 54.0% (162 of 300 images) at ε = 32/255.
Verdict: passed
fashion-wongkolter meets every gate, against the strongest attacks tried. The attacker knows the weights, and may change each pixel by up to 32 of its 255 levels (L∞ ε = 32/255).
Keep this folder, and hold the next release to it: robust-cusp compare THIS_FOLDER NEW_FOLDER --max-drop 0.02</system-out>
    </testcase>
  </testsuite>
</testsuites>
