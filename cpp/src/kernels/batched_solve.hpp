#pragma once

// Solves the normal equations of kLanes segments at once. Matrices are square with the target last,
// and only the upper triangle is used. p is the variable count, and q = p + 1.

#include "kernels/batched_moments.hpp"

namespace gramfit::detail::batched {
inline namespace GRAMFIT_TARGET {

template <class Moments>
class BatchedSolver {
  using Scalar = typename Moments::Scalar;

 public:
  static Index get_scratch_size(Index q) {
    return (q * q + 2 * q) * VectorArray<Scalar>::kStep + (kVectorCount * q + q + 1) * kLanes;
  }

  BatchedSolver(const BatchedOptions& options, const BatchedResults& results, double* scratch)
      : options_(options), results_(results), scratch_(scratch) {}

  // fits[lane] is the row of the results, or -1 for none. Excluded columns overwrite `moments`.
  void solve(Moments moments, const Index* fits) const {
    bool has_pending = false;
    for (int lane = 0; lane < kLanes; ++lane) has_pending = has_pending || is_pending(fits[lane]);
    if (!has_pending) return;
    for (int lane = 0; results_.excluded != nullptr && lane < kLanes; ++lane) {
      if (fits[lane] >= 0)
        exclude_columns(moments, lane, results_.excluded + fits[lane] * (moments.columns() - 1));
    }
    Factorization factorization(options_, moments, scratch_);
    factorization.initialize();
    const Index p = factorization.p();
    const auto full_rank = static_cast<double>(p);
    Vec total = factorization.diagonal[p];
    IntVec is_decided = ~IntVec{};
    if constexpr (kIsDoubleDoubleVec<Scalar>) {
      const double tolerance = options_.moment_error;
      is_decided = factorization.count_rank(!options_.intercept, true, tolerance) == full_rank;
      if (!options_.intercept) {
        // The columns span a constant if centering reduces their rank. R² is then centered.
        const Vec centered_rank = factorization.count_rank(false, false, tolerance);
        total = select(centered_rank < factorization.count_rank(true, false, tolerance),
                       factorization.centered_squares[p], total);
      }
      // Uncentered sums lose digits, so factorize the centered ones and add the mean as an update.
      factorization.fill_matrix(false, true);
      factorization.factorize(moments.columns(), options_.moment_error);
      if (!options_.intercept) factorization.add_mean_row();
      factorization.compute_coefficients();
    } else {
      if (!options_.intercept && options_.ridge > 0) {
        // The penalty hides a spanned constant from the test in `is_accurate`.
        is_decided =
            factorization.count_rank(false, false, options_.residual_tolerance) == full_rank;
      }
      factorization.fill_matrix(!options_.intercept, true);
      is_decided &= factorization.factorize(moments.columns(), 0.0);
      factorization.compute_coefficients();
      is_decided &= factorization.is_accurate();
    }
    write_results(factorization, is_decided, total, fits);
  }

 private:
  static constexpr Index kVectorCount = 7;
  static constexpr Index kPrefetchDistance = 8;

  struct Factorization {
    const BatchedOptions options;
    const Moments moments;
    const VectorArray<Scalar> matrix, mean, row;
    const VectorArray<Vec> centered_squares, diagonal, rounding_error_bound, penalty, reciprocal,
        coef, variance, root;
    const Vec weight;
    Vec intercept{}, leverage{}, residual{};

    GRAMFIT_INLINE Factorization(const BatchedOptions& source_options, Moments source,
                                 double* scratch)
        : options(source_options),
          moments(source),
          matrix{scratch},
          mean(matrix + q() * q()),
          row(mean + q()),
          centered_squares{(row + q()).data},
          diagonal(centered_squares + q()),
          rounding_error_bound(diagonal + q()),
          penalty(rounding_error_bound + q()),
          reciprocal(penalty + q()),
          coef(reciprocal + q()),
          variance(coef + q()),
          root(variance + q()),
          weight(get_high(source.weight()[0])) {}

    [[nodiscard]] GRAMFIT_INLINE Index q() const { return moments.columns(); }
    [[nodiscard]] GRAMFIT_INLINE Index p() const { return moments.columns() - 1; }
    [[nodiscard]] GRAMFIT_INLINE VectorArray<Scalar> matrix_row(Index i) const {
      return matrix + i * q();
    }

    // Returns the square root of the scale of column j, or of the weights for j = q.
    [[nodiscard]] GRAMFIT_INLINE Vec get_root_scale(Index j) const {
      return kIsDoubleDoubleVec<Scalar> ? root[j] : splat(1.0);
    }

    GRAMFIT_INLINE void initialize() const {
      if constexpr (kIsDoubleDoubleVec<Scalar>) {
        for (Index j = 0; j <= q(); ++j) root.set(j, square_root(moments.scales()[j]));
      }
      const Vec remaining_weight =
          get_high(moments.weight()[0] - moments.header()[Moments::kMaxWeight]);
      const Vec weight_fraction = max_lanes(remaining_weight, Vec{}) / weight;
      for (Index j = 0, index = 0; j < q(); index += q() - j, ++j) {
        mean.set(j, moments.offset()[j] + moments.origin()[j]);
        const Vec centered = get_high(moments.products()[index]);
        const Vec uncentered = centered + weight * get_high(mean[j]) * get_high(mean[j]);
        Vec ridge = splat(j < p() ? options.ridge : 0.0);
        if (kIsDoubleDoubleVec<Scalar> && j < p() && options.ridge > 0) {
          const Vec scaled_root = square_root(ridge) / root[q()] / moments.scales()[j];
          ridge = min_lanes(scaled_root * scaled_root,
                            splat(options.max_sum * options.max_sum * options.max_sum));
        }
        penalty.set(j, ridge);
        centered_squares.set(j, centered);
        diagonal.set(j, (options.intercept ? centered : uncentered) + ridge);
        if (j < p()) {
          const Vec mean_squares = weight * get_high(mean[j]) * get_high(mean[j]);
          rounding_error_bound.set(
              j, options.squared_storage_error[j] * (centered + mean_squares * weight_fraction));
        }
      }
    }

    GRAMFIT_INLINE void fill_matrix(bool is_uncentered, bool with_penalty) const {
      for (Index i = 0, index = 0; i < q(); ++i) {
        const Scalar sum = mean[i] * moments.weight()[0];
        for (Index j = i; j < q(); ++j, ++index) {
          Scalar entry = moments.products()[index];
          if (is_uncentered) entry = add_product(entry, sum, mean[j]);
          matrix_row(i).set(j, j == i && with_penalty ? entry + penalty[i] : entry);
        }
      }
    }

    // Overwrites the leading block with D and unit upper triangular U, where matrix = UᵀDU. A pivot
    // at or below its tolerance becomes zero, with its row. Returns the lanes with no such pivot.
    GRAMFIT_INLINE IntVec factorize(Index size, double relative_tolerance) const {
      const double minimum = 1 / (options.max_sum * options.max_sum * options.max_sum);
      IntVec is_full_rank = ~IntVec{};
      for (Index j = 0; j < p(); ++j) {
        const Scalar pivot = matrix_row(j)[j];
        const IntVec is_independent =
            get_high(pivot) > relative_tolerance * centered_squares[j] + minimum;
        const Scalar inverse =
            select_lanes(is_independent, from_vec<Scalar>(splat(1.0)) / pivot, Scalar{});
        is_full_rank &= is_independent;
        reciprocal.set(j, get_high(inverse));
        matrix_row(j).set(j, select_lanes(is_independent, pivot, Scalar{}));
        for (Index i = j + 1; i < size; ++i) {
          const Scalar multiplier = matrix_row(j)[i] * inverse;
          for (Index k = i; k < size; ++k) {
            matrix_row(i).set(k, add_product(matrix_row(i)[k], -multiplier, matrix_row(j)[k]));
          }
          matrix_row(j).set(i, multiplier);
        }
      }
      return is_full_rank;
    }

    // Counts the positive pivots of the Gram matrix minus its error bound.
    [[nodiscard]] Vec count_rank(bool is_uncentered, bool with_penalty, double tolerance) const {
      fill_matrix(is_uncentered, with_penalty);
      for (Index j = 0; j < p(); ++j) {
        const Scalar entry = matrix_row(j)[j];
        matrix_row(j).set(j, entry - (rounding_error_bound[j] + tolerance * get_high(entry)));
      }
      factorize(p(), 0.0);
      Vec rank{};
      for (Index j = 0; j < p(); ++j) rank += select(reciprocal[j] > 0.0, splat(1.0), Vec{});
      return rank;
    }

    // Adds weight * mean * meanᵀ to the factors, by square-root-free Givens rotations.
    void add_mean_row() const {
      Scalar remaining_weight = moments.weight()[0];
      for (Index j = 0; j < q(); ++j) row.set(j, mean[j]);
      for (Index j = 0; j < q(); ++j) {
        const Scalar weighted_entry = remaining_weight * row[j];
        const Scalar pivot = matrix_row(j)[j] + weighted_entry * row[j];
        const Scalar inverse = from_vec<Scalar>(splat(1.0)) / replace_zero(pivot);
        const Scalar cosine =
            select_lanes(get_high(pivot) == 0.0, inverse, matrix_row(j)[j] * inverse);
        const Scalar sine = weighted_entry * inverse;
        for (Index k = j + 1; k < q(); ++k) {
          const Scalar entry = row[k];
          row.set(k, entry - matrix_row(j)[k] * row[j]);
          matrix_row(j).set(k, matrix_row(j)[k] * cosine + entry * sine);
        }
        matrix_row(j).set(j, pivot);
        reciprocal.set(j, get_high(inverse));
        remaining_weight = remaining_weight * cosine;
      }
    }

    // Inverts U in place, column by column. The last column becomes minus the coefficients.
    GRAMFIT_INLINE void compute_coefficients() {
      for (Index k = 0; k < q(); ++k) {
        Scalar projected = mean[k];
        for (Index i = 0; i < k; ++i) {
          Scalar entry = -matrix_row(i)[k];
          for (Index j = i + 1; j < k; ++j)
            entry = add_product(entry, -matrix_row(i)[j], matrix_row(j)[k]);
          matrix_row(i).set(k, entry);
          projected = add_product(projected, mean[i], entry);
          if (k < p())
            variance.set(i, variance[i] + get_high(entry) * get_high(entry) * reciprocal[k]);
        }
        if (k < p()) {
          variance.set(k, reciprocal[k]);
          leverage += get_high(projected) * get_high(projected) * reciprocal[k];
        } else if (options.intercept) {
          intercept = get_high(projected);
        }
      }
      residual = get_high(matrix_row(p())[p()]);
      for (Index j = 0; j < p(); ++j) {
        coef.set(j, -get_high(matrix_row(j)[p()]));
        residual -= penalty[j] * coef[j] * coef[j];
      }
      residual = max_lanes(residual, Vec{});
    }

    // Returns the lanes whose squared forward error bounds meet the tolerances, for perturbations
    // of `moment_error` relative to the column norms.
    [[nodiscard]] GRAMFIT_INLINE IntVec is_accurate() const {
      const Vec total = diagonal[p()];
      Vec inflation{};
      Vec storage_error{};
      Vec magnitude = total;
      Vec intercept_terms = mean[p()] * mean[p()];
      Vec maximum = max_lanes(weight, total);
      Vec minimum = min_lanes(weight, total);
      for (Index j = 0; j < p(); ++j) {
        const Vec square = coef[j] * coef[j];
        inflation += variance[j] * diagonal[j];
        storage_error += variance[j] * rounding_error_bound[j];
        magnitude += square * diagonal[j];
        intercept_terms += square * mean[j] * mean[j];
        maximum = max_lanes(maximum, diagonal[j]);
        minimum = min_lanes(minimum, diagonal[j]);
      }
      const double ratio = options.moment_error / options.coefficient_tolerance;
      const Vec error = ratio * ratio * magnitude * inflation;
      IntVec meets_tolerance = (maximum < options.max_sum) & (minimum > 1 / options.max_sum) &
                               (options.moment_error * inflation <= options.residual_tolerance) &
                               (ratio * magnitude <= total) &
                               (storage_error <= options.storage_error_tolerance);
      for (Index j = 0; j < p(); ++j) {
        const Vec limit = max_lanes(coef[j] * coef[j] * diagonal[j], centered_squares[p()]);
        meets_tolerance &= error * (variance[j] * diagonal[j]) <= limit;
      }
      if (options.intercept) {
        const Vec limit = max_lanes(intercept * intercept * weight, centered_squares[p()]);
        meets_tolerance &=
            error * leverage * weight + ratio * ratio * (intercept_terms * weight + magnitude) <=
            limit;
      } else if (options.ridge == 0) {
        // 1 - weight * leverage is the fraction of a constant's squared norm outside the span of
        // the columns. Only double-double can decide whether a value within its error bound is
        // zero.
        meets_tolerance &=
            1.0 - weight * leverage >
            storage_error + 4.0 * static_cast<double>(q()) * options.moment_error * inflation;
      }
      if (options.standard_errors) {
        meets_tolerance &=
            options.moment_error * magnitude <= options.residual_tolerance * residual;
      }
      return meets_tolerance;
    }
  };

  [[nodiscard]] GRAMFIT_INLINE bool is_pending(Index fit) const {
    return fit >= 0 && results_.status[fit] == kUndecided;
  }

  GRAMFIT_INLINE void write_results(const Factorization& factorization, IntVec is_decided,
                                    Vec total, const Index* fits) const {
    const Index p = factorization.p();
    const Vec count = factorization.moments.header()[Moments::kCount];
    const Vec y_root = factorization.get_root_scale(p);
    const Vec intercept = factorization.intercept * (y_root * y_root) + 0.0;
    Vec overflow = intercept * 0.0;
    // The scale is applied in two halves, so that no intermediate value overflows.
    const auto to_data_units = [&](Vec value, Index j) {
      const Vec unit = y_root / factorization.get_root_scale(j);
      return value * unit * unit;
    };
    for (Index j = 0; j < p; ++j) {
      factorization.coef.set(j, to_data_units(factorization.coef[j], j) + 0.0);
      overflow += factorization.coef[j] * 0.0;
    }
    Vec status = select(overflow == 0.0, splat(kOk), splat(kOverflow));
    status =
        select(is_decided, status, splat(kIsDoubleDoubleVec<Scalar> ? kRedundant : kUndecided));
    status = select(factorization.weight >= 0.0, status, splat(kNotFinite));
    status = select(count < options_.min_rows, splat(kTooFewRows), status);
    const Vec valid_or_nan = select(status == splat(kOk), splat(1.0), splat(__builtin_nan("")));

    const Vec r2 =
        select(total > 0.0, 1.0 - factorization.residual / replace_zero(total), splat(1.0)) *
        valid_or_nan;
    Vec residual_sd{};
    Vec intercept_error{};
    if (options_.standard_errors) {
      const Vec residual_df = count - static_cast<double>(p + (options_.intercept ? 1 : 0));
      residual_sd = square_root(factorization.residual / residual_df) * valid_or_nan;
      residual_sd = select(residual_df > 0.0, residual_sd, splat(__builtin_nan("")));
      for (Index j = 0; j < p; ++j) {
        factorization.variance.set(
            j, to_data_units(residual_sd * square_root(factorization.variance[j]), j));
      }
      intercept_error = residual_sd *
                        square_root(1.0 / factorization.weight + factorization.leverage) *
                        (y_root * y_root);
      residual_sd = residual_sd * y_root * factorization.get_root_scale(p + 1) * y_root;
    }
    const BatchedResults out = results_;
    for (int lane = 0; lane < kLanes; ++lane) {
      const Index fit = fits[lane];
      if (!is_pending(fit)) continue;
      // A store that misses the cache would stall all later stores.
      __builtin_prefetch(out.n_rows + fit + kPrefetchDistance);
      __builtin_prefetch(out.r2 + fit + kPrefetchDistance);
      __builtin_prefetch(out.intercept + fit + kPrefetchDistance);
      __builtin_prefetch(out.coef + (fit + kPrefetchDistance) * p);
      out.status[fit] = static_cast<std::uint8_t>(status[lane]);
      out.n_rows[fit] = static_cast<Index>(count[lane]);
      out.r2[fit] = r2[lane];
      out.intercept[fit] = intercept[lane] * valid_or_nan[lane];
      for (Index j = 0; j < p; ++j) {
        out.coef[fit * p + j] = factorization.coef.data[j * kLanes + lane] * valid_or_nan[lane];
      }
      if (!options_.standard_errors) continue;
      double* errors = out.errors + fit * (p + 2);
      errors[0] = residual_sd[lane];
      errors[1] = intercept_error[lane];
      for (Index j = 0; j < p; ++j) errors[2 + j] = factorization.variance.data[j * kLanes + lane];
    }
  }

  BatchedOptions options_;
  BatchedResults results_;
  double* scratch_;
};

}  // namespace GRAMFIT_TARGET
}  // namespace gramfit::detail::batched
