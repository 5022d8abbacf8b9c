// Runs gradient descent at three learning rates, and prints the path of the automatic one.

#include <gramfit/descent.hpp>
#include <iostream>
#include <vector>

int main() {
  const std::vector<double> x{1, 2, 3, 4, 5, 6};
  const std::vector<double> y{13, 14, 20, 21, 25, 30};

  for (const double rate : {0.001, 0.1, 1.0}) {
    try {
      const gramfit::DescentFit fit = gramfit::fit_descent(
          x, y, {.learning_rate = rate, .scaling = gramfit::Scaling::none, .max_iter = 5000});
      std::cout << rate << (fit.converged ? ": converged after " : ": too slow for ")
                << fit.iterations << " steps\n";
    } catch (const gramfit::DivergenceError& error) {
      std::cout << rate << ": " << error.what() << "\n";
    }
  }

  const gramfit::History history = gramfit::fit_descent(x, y).history;
  for (std::size_t k = 0; k < history.steps.size(); ++k) {
    std::cout << "step " << history.steps[k] << ": J = " << history.cost[k] << " at ("
              << history.theta(k)[0] << ", " << history.theta(k)[1] << ")\n";
  }
}
