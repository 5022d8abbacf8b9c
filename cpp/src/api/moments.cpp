#include <gramfit/moments.hpp>
#include <stdexcept>

#include "api/input.hpp"
#include "api/moments_state.hpp"
#include "api/result.hpp"
#include "core/accumulation.hpp"

namespace gramfit {

Moments Moments::of(const Columns& X, const Columns& Y, const Options& options) {
  const detail::RowBlock row_block = detail::make_row_block(X, Y, options);
  const detail::PolynomialTerms terms(X.cols, options.degree, options.interactions);
  const detail::Context context{options.threads, {}};
  State state{terms, Y.cols,
              detail::accumulate_moments<detail::DoubleDouble>(row_block, terms, context)};
  if (state.sums && detail::needs_witness(*state.sums)) {
    state.witness = detail::select_witness_rows(row_block, terms, context);
  }
  Moments moments;
  moments.state_ = std::make_shared<const State>(std::move(state));
  return moments;
}

Moments& Moments::operator+=(const Moments& other) {
  if (state_ && other.state_ && state_->describe() != other.state_->describe()) {
    throw std::invalid_argument("Moments of " + other.state_->describe() +
                                " cannot be added to those of " + state_->describe() + ".");
  }
  if (!other.state_) return *this;
  if (!state_ || !state_->sums) {
    state_ = other.state_;
  } else if (const auto& added = other.state_->sums) {
    state_ = std::make_shared<const State>(
        State{state_->terms, state_->target_count, state_->sums->merge(*added),
              detail::merge_witness_rows(state_->witness, other.state_->witness, state_->terms)});
  }
  return *this;
}

std::int64_t Moments::rows() const { return state_ && state_->sums ? state_->sums->rows : 0; }

std::vector<Fit> Moments::solve_targets(const Options& options) const {
  detail::validate_options(options);
  if (!state_ || !state_->sums) throw std::invalid_argument("The moments hold no rows.");
  if (options.weights.rows != 0 ||
      (options.degree != 1 && options.degree != state_->terms.degree())) {
    throw std::invalid_argument(
        "Give weights and degree to Moments::of: solving cannot change them.");
  }
  const auto& sums = *state_->sums;
  return detail::FitAccess::solve_fits(options, [&](const detail::Model& model) {
    return detail::solve_double_double(sums, model, {options.threads, {}}, nullptr,
                                       state_->witness);
  });
}

Fit Moments::solve(const Options& options) const {
  if (state_ && state_->target_count != 1) {
    throw std::invalid_argument("The moments have several targets. Use solve_targets.");
  }
  return std::move(solve_targets(options).front());
}

}  // namespace gramfit
