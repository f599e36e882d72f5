#include "oracle.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace test {
namespace {

double norm_of(const matrix& a) {
  return std::sqrt(std::inner_product(a.values.begin(), a.values.end(), a.values.begin(), 0.0));
}

matrix plus_share(matrix a, double share, const matrix& b) {
  for (std::size_t i = 0; i < a.values.size(); ++i) {
    a.values[i] += share * b.values[i];
  }
  return a;
}

/// Takes a column out of the problem whose inverse this is.
void eliminate(matrix& inverse, std::int64_t column) {
  const double* const pivot = &inverse(column, 0);
  for (std::int64_t i = 0; i < inverse.rows; ++i) {
    const double share = i == column ? 0 : inverse(i, column) / pivot[column];
    for (std::int64_t j = 0; j < inverse.rows; ++j) {
      inverse(i, j) -= share * pivot[j];
    }
  }
}

flags largest(const matrix& scores, double share) {
  const extents order = order_by(std::ssize(scores.values),
                                 [&](std::int64_t i) { return std::abs(scores.values[i]); });
  flags kept(order.size(), true);
  for (std::int64_t i = 0; i < std::llrint(share * static_cast<double>(order.size())); ++i) {
    kept[order[i]] = false;
  }
  return kept;
}

matrix only_kept(matrix a, const flags& kept) {
  for (std::size_t i = 0; i < kept.size(); ++i) {
    a.values[i] = kept[i] ? a.values[i] : 0;
  }
  return a;
}

}  // namespace

matrix transposed(const matrix& a) {
  matrix result(a.columns, a.rows);
  for (std::int64_t i = 0; i < a.rows; ++i) {
    for (std::int64_t j = 0; j < a.columns; ++j) {
      result(j, i) = a(i, j);
    }
  }
  return result;
}

matrix operator*(const matrix& a, const matrix& b) {
  matrix result(a.rows, b.columns);
  for (std::int64_t i = 0; i < a.rows; ++i) {
    for (std::int64_t k = 0; k < a.columns; ++k) {
      for (std::int64_t j = 0; j < b.columns; ++j) {
        result(i, j) += a(i, k) * b(k, j);
      }
    }
  }
  return result;
}

matrix operator+(const matrix& a, const matrix& b) { return plus_share(a, 1, b); }
matrix operator-(const matrix& a, const matrix& b) { return plus_share(a, -1, b); }

// Gauss and Jordan's way, which needs no pivoting on a positive definite matrix.
matrix inverse(matrix a) {
  for (std::int64_t k = 0; k < a.rows; ++k) {
    const double pivot = std::exchange(a(k, k), 1);
    for (std::int64_t j = 0; j < a.rows; ++j) {
      a(k, j) /= pivot;
    }
    for (std::int64_t i = 0; i < a.rows; ++i) {
      const double share = i == k ? 0 : std::exchange(a(i, k), 0);
      for (std::int64_t j = 0; j < a.rows; ++j) {
        a(i, j) -= share * a(k, j);
      }
    }
  }
  return a;
}

double distance(const matrix& a, const matrix& b) { return norm_of(a - b) / norm_of(b); }

extents order_by(std::int64_t count, const std::function<double(std::int64_t)>& key) {
  extents order(count);
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](std::int64_t a, std::int64_t b) {
    return std::pair(key(a), a) < std::pair(key(b), b);
  });
  return order;
}

matrix gaussian(random& source, std::int64_t rows, std::int64_t columns, double scale) {
  matrix result(rows, columns);
  for (double& value : result.values) {
    value = static_cast<float>(source.normal() * scale);
  }
  return result;
}

matrix activations(random& source, std::int64_t tokens, std::int64_t features) {
  const std::int64_t causes = features / 4 + 1;
  matrix result =
      gaussian(source, tokens, causes) * gaussian(source, causes, features, 1 / std::sqrt(causes)) +
      gaussian(source, tokens, features, 0.3);
  for (std::int64_t j = 0; j < features; ++j) {
    const double size = std::exp(0.5 * source.normal());
    for (std::int64_t i = 0; i < tokens; ++i) {
      result(i, j) = static_cast<float>(result(i, j) * size);
    }
  }
  return result;
}

matrix damped_gram(const matrix& x, double mean_share, double own_share) {
  matrix h = transposed(x) * x;
  const double mean = norm_of(x) * norm_of(x) / static_cast<double>(h.rows);
  for (std::int64_t i = 0; i < h.rows; ++i) {
    h(i, i) += mean_share * mean + own_share * h(i, i);
  }
  return h;
}

double output_error(const matrix& q, const matrix& w, const matrix& x) {
  const matrix columns = transposed(x);
  return distance(q * columns, w * columns);
}

matrix least_squares(const matrix& w, const matrix& h, const flags& kept) {
  const matrix wanted = w * h;
  matrix result(w.rows, w.columns);
  for (std::int64_t row = 0; row < w.rows; ++row) {
    extents left;
    for (std::int64_t j = 0; j < w.columns; ++j) {
      if (kept[row * w.columns + j]) {
        left.push_back(j);
      }
    }
    matrix part(std::ssize(left), std::ssize(left));
    matrix right(1, part.rows);
    for (std::int64_t i = 0; i < part.rows; ++i) {
      right(0, i) = wanted(row, left[i]);
      for (std::int64_t j = 0; j < part.rows; ++j) {
        part(i, j) = h(left[i], left[j]);
      }
    }
    const matrix solved = right * inverse(part);
    for (std::int64_t i = 0; i < part.rows; ++i) {
      result(row, left[i]) = solved(0, i);
    }
  }
  return result;
}

matrix surgeon(
    matrix w, const matrix& h, const extents& order, std::int64_t run,
    const std::function<void(std::int64_t, const matrix&, const std::vector<double>&)>& decide,
    const settlement& settle) {
  matrix open = inverse(h);
  for (std::int64_t place = 0; place < w.columns; ++place) {
    if (decide && place % run == 0) {
      matrix ahead = open;
      std::vector<double> costs;
      for (std::int64_t i = place; i < place + run; ++i) {
        costs.push_back(1 / ahead(order[i], order[i]));
        eliminate(ahead, order[i]);
      }
      decide(place, w, costs);
    }
    const std::int64_t column = order[place];
    for (std::int64_t row = 0; row < w.rows; ++row) {
      const double value = settle(row, column, w(row, column));
      const double error = (w(row, column) - value) / open(column, column);
      for (std::int64_t later = place + 1; later < w.columns; ++later) {
        w(row, order[later]) -= error * open(column, order[later]);
      }
      w(row, column) = value;
    }
    eliminate(open, column);
  }
  return w;
}

matrix sparse_gpt(const matrix& w, const matrix& h, std::int64_t keep, std::int64_t run,
                  const settlement& settle) {
  matrix kept(w.rows, w.columns);
  const auto decide = [&](std::int64_t first, const matrix& now, const std::vector<double>& costs) {
    for (std::int64_t row = 0; row < w.rows; ++row) {
      const extents ranked = order_by(
          run, [&](std::int64_t i) { return -std::pow(now(row, first + i), 2) * costs[i]; });
      for (std::int64_t i = 0; i < keep; ++i) {
        kept(row, first + ranked[i]) = 1;
      }
    }
  };
  return surgeon(w, h, order_by(w.columns, [](std::int64_t) { return 0; }), run, decide,
                 [&](std::int64_t row, std::int64_t column, double value) {
                   return settle(row, column, value * kept(row, column));
                 });
}

matrix admm(const matrix& w, const matrix& h, double share, int steps, double penalty) {
  matrix norms(h.rows, h.rows);
  matrix pull(h.rows, h.rows);
  for (std::int64_t i = 0; i < h.rows; ++i) {
    norms(i, i) = std::sqrt(h(i, i));
    pull(i, i) = penalty;
  }
  const matrix unit = inverse(norms) * h * inverse(norms);
  const matrix step_matrix = inverse(unit + pull);
  const matrix fixed = w * norms * unit;
  const int growing = steps * 3 / 4;
  matrix free = w * norms;
  matrix dual(w.rows, w.columns);
  flags kept;
  for (int step = 1; step <= steps; ++step) {
    if (step <= growing) {
      kept = largest(free + dual, share * std::pow(static_cast<double>(step) / growing, 3));
    }
    const matrix sparse = only_kept(free + dual, kept);
    dual = dual + free - sparse;
    free = (fixed + (sparse - dual) * pull) * step_matrix;
  }
  return only_kept(free + dual, kept) * inverse(norms);
}

}  // namespace test
