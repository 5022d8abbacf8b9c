// Fits the rows of several workers, each of which sends only the bytes of its moments.

#include <cstddef>
#include <gramfit/gramfit.hpp>
#include <iostream>
#include <vector>

// In a real program, this runs in another process and its result crosses a pipe or a socket.
std::vector<std::byte> run_worker(int worker_index) {
  std::vector<double> x;
  std::vector<double> y;
  for (int i = 0; i < 10'000; ++i) {
    x.push_back(10'000 * worker_index + i);
    y.push_back(5 + 0.25 * x.back() + i % 3 - 1);
  }
  return gramfit::Moments::of(x, y).to_bytes();
}

int main() {
  gramfit::Moments total;
  for (int worker_index = 0; worker_index < 4; ++worker_index) {
    total += gramfit::Moments::from_bytes(run_worker(worker_index));
  }
  const gramfit::Fit fit = total.solve();
  std::cout << fit.rows << " rows: y = " << fit.intercept << " + " << fit.coef[0] << " x\n";
}
