// Fits a parabola to a stream of batches, and holds one batch at a time.

#include <cmath>
#include <gramfit/gramfit.hpp>
#include <iostream>
#include <vector>

int main() {
  std::vector<double> time(10'000);
  std::vector<double> height(time.size());
  gramfit::Moments moments;
  double now = 0;
  for (int batch = 0; batch < 20; ++batch) {
    for (std::size_t i = 0; i < time.size(); ++i) {
      now += 1e-4;
      time[i] = now;
      height[i] = 100 * now - 4.9 * now * now + std::sin(1e5 * now);
    }
    moments += gramfit::Moments::of(time, height, {.degree = 2});
  }
  const gramfit::Fit fit = moments.solve();
  std::cout << fit.rows << " rows: speed " << fit.coef[0] << ", gravity " << -2 * fit.coef[1]
            << "\n";
}
