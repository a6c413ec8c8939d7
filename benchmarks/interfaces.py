"""Time every method and command on a synthetic table at three sizes, or the commands on tables of extreme shapes.

    python benchmarks/interfaces.py [ROWS ...] [--only GROUP ...] [--cpu] [--keep DIRECTORY]
    python benchmarks/interfaces.py --shapes [SHAPE ...] [--only COMMAND ...]

The query count is a tenth of the row count. A command's time covers its whole process. Requires Linux.
"""

import argparse
import logging
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl

import nearkin

QUERY_ROW = "40,1,2,3,north,shop7,2024-03-01,yes"
COMMANDS = {
    "fit": "fit t.csv",
    "predict": "predict t.nearkin q.csv -o p.csv",
    "predict --row": f"predict t.nearkin --row {QUERY_ROW}",
    "evaluate": "evaluate t.nearkin q.csv",
    "explain": "explain t.nearkin q.csv -o why.csv",
    "explain --row": f"explain t.nearkin --row {QUERY_ROW}",
    "audit MODEL": "audit t.nearkin",
    "audit DATA": "audit t.csv",
    "report": "report t.nearkin",
    "neighbors": "neighbors t.csv q.csv -o n.csv",
    "impute": "impute t.csv -o filled.csv",
}
# "audit MODEL" is omitted because "report" includes it.
SHAPE_COMMANDS = "fit", "explain", "audit DATA", "report", "neighbors", "impute"

# A command is killed when it exceeds this limit.
CPU_TIMEOUT_SECONDS = 90


def generate_mixed_table(row_count):
    rng = np.random.default_rng(0)
    age = rng.integers(18, 80, row_count)
    a, b, c = rng.normal(size=(3, row_count)).round(3)
    days = rng.integers(900, size=row_count)
    region, shop = rng.choice(["north", "south", "east", "west"], row_count), rng.zipf(1.5, row_count) % 30
    price = age / 20 + a * b + (region == "east") + np.sin(days / 58) + 0.3 * rng.normal(size=row_count)
    return pl.DataFrame(
        {
            "age": age,
            "a": a,
            "b": b,
            "c": pl.Series(np.where(rng.random(row_count) < 0.1, np.nan, c), nan_to_null=True),
            "region": region,
            "shop": np.char.add("shop", shop.astype(str)),
            "day": np.datetime64("2023-01-01") + days,
            "member": rng.choice(["yes", "no"], row_count),
            "price": price.round(2),
        }
    )


def write_tables(directory, generate_table, row_count, *arguments):
    """Generate one table, and write `row_count` rows to t.csv and the remaining query rows to q.csv in `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    rows = generate_table(row_count + row_count // 10, *arguments)
    rows[:row_count].write_csv(directory / "t.csv")
    rows[row_count:].write_csv(directory / "q.csv")
    return directory


def run_command(name, directory, **environment):
    """Run the command `name` in `directory`, and return its exit status and resource usage."""
    command, devnull = [sys.executable, "-m", "nearkin", *COMMANDS[name].split()], subprocess.DEVNULL
    with subprocess.Popen(
        command, cwd=directory, env=os.environ | environment, stdout=devnull, stderr=devnull
    ) as process:
        resource.prlimit(process.pid, resource.RLIMIT_CPU, (CPU_TIMEOUT_SECONDS, CPU_TIMEOUT_SECONDS))
        _, status, usage = os.wait4(process.pid, 0)
    return os.waitstatus_to_exitcode(status), usage


def print_table_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_table_header(*cells):
    print_table_row(*cells)
    print("|---" * len(cells) + "|")


# Each group is a generator. It yields a step's name when the step completes, or None after untimed setup.


def read_tables(directory):
    frame, queries = (nearkin.read_table(directory / name) for name in ("t.csv", "q.csv"))
    return frame.drop("price"), frame["price"].to_numpy(), queries.drop("price")


def read_numeric_arrays(directory):
    X, y, Q = read_tables(directory)
    return *(frame.select(pl.col("age") / 20, "a", "b", "c").to_numpy() for frame in (X, Q)), y


def run_steps(class_name, steps):
    for name, run_step in steps.items():
        run_step()
        yield f"{class_name}: {name}"


def run_reading_steps(directory):
    read_tables(directory)
    yield "read_table"


def run_regressor_steps(directory):
    from nearkin.report import write_report

    (X, y, Q), model = read_tables(directory), nearkin.AutoKNNRegressor()
    fixed_parameters = {"plain": True, "k": 5, "metric": "euclidean", "scale": "standard", "weights": "uniform"}
    steps = {
        "fit, all pinned": lambda: nearkin.AutoKNNRegressor(**fixed_parameters).fit(X, y),
        "fit, plain": lambda: nearkin.AutoKNNRegressor(plain=True).fit(X, y),
        "fit": lambda: model.fit(X, y),
        "predict": lambda: model.predict(Q),
        "predict, one row": lambda: model.predict(Q[:1]),
        "predict_interval": lambda: model.predict_interval(Q),
        "kneighbors": lambda: model.kneighbors(Q),
        "transform": lambda: model.transform(Q),
        "explain, and read the rows": lambda: [explanation.rows for explanation in model.explain(Q)],
        "column_importances_": lambda: model.column_importances_,
        "audit": model.audit,
        "write_report": lambda: write_report(model, directory / "r.html"),
        "save": lambda: model.save(directory / "m"),
        "load, and predict one row": lambda: nearkin.load(directory / "m").predict(Q[:1]),
        "partial_fit, remove, predict one row": lambda: model.partial_fit(Q, y[: len(Q)]).remove(0).predict(Q[:1]),
    }
    yield
    yield from run_steps("AutoKNNRegressor", steps)


def run_classifier_steps(directory):
    (X, y, Q), model = read_tables(directory), nearkin.AutoKNNClassifier()
    steps = {
        "fit": lambda: model.fit(X, y.clip(0, 4).astype(int)),
        "predict_proba": lambda: model.predict_proba(Q),
        "predict_set": lambda: model.predict_set(Q),
    }
    yield
    yield from run_steps("AutoKNNClassifier", steps)


def run_auto_neighbors_steps(directory):
    (X, _, Q), model = read_tables(directory), nearkin.AutoNeighbors()
    steps = {
        "fit": lambda: model.fit(X),
        "kneighbors": lambda: model.kneighbors(Q),
        "outlier_scores": lambda: model.outlier_scores(Q),
        "audit": model.audit,
    }
    yield
    yield from run_steps("AutoNeighbors", steps)


def run_imputer_steps(directory):
    X, _, Q = read_tables(directory)
    model = nearkin.AutoKNNImputer()
    rows, queries, _ = read_numeric_arrays(directory)
    incomplete_row = Q.filter(pl.col("c").is_null())[:1]
    steps = {
        "fit, transform": lambda: model.fit(X).transform(Q),
        "transform, one row": lambda: model.transform(incomplete_row),
    }
    yield
    yield from run_steps("AutoKNNImputer", steps)
    nearkin.KNNImputer().fit(rows).transform(queries)
    yield "KNNImputer: fit, transform"


def run_drop_in_steps(directory):
    X, Q, y = map(np.nan_to_num, read_numeric_arrays(directory))
    radius, labels = 4 / len(X) ** 0.25, y > 3  # The expected neighbor count is the same at each size.
    steps = {
        "KNeighborsClassifier: fit, predict": lambda: nearkin.KNeighborsClassifier().fit(X, labels).predict(Q),
        "KNeighborsRegressor: fit, predict": lambda: nearkin.KNeighborsRegressor().fit(X, y).predict(Q),
        "RadiusNeighborsClassifier: fit, predict": lambda: (
            nearkin.RadiusNeighborsClassifier(radius, outlier_label="most_frequent").fit(X, labels).predict(Q)
        ),
        "RadiusNeighborsRegressor: fit, predict": lambda: (
            nearkin.RadiusNeighborsRegressor(radius).fit(X, y).predict(X[: len(Q)])
        ),
        "NearestNeighbors: fit, kneighbors": lambda: nearkin.NearestNeighbors().fit(X).kneighbors(Q),
        "KNeighborsTransformer: fit_transform": lambda: nearkin.KNeighborsTransformer().fit_transform(X),
        "RadiusNeighborsTransformer: fit_transform": lambda: nearkin.RadiusNeighborsTransformer(
            radius=radius
        ).fit_transform(X),
        "kneighbors_graph": lambda: nearkin.kneighbors_graph(X, 5),
        "radius_neighbors_graph": lambda: nearkin.radius_neighbors_graph(X, radius),
        "LocalOutlierFactor: fit_predict": lambda: nearkin.LocalOutlierFactor().fit_predict(X),
        "KDTree: build, query": lambda: nearkin.KDTree(X).query(Q, 5),
        "BallTree: build, query_radius": lambda: nearkin.BallTree(X).query_radius(Q, radius),
    }
    yield
    for name, run_step in steps.items():
        run_step()
        yield name


def run_index_steps(directory):
    X, Q, _ = map(np.nan_to_num, read_numeric_arrays(directory))
    yield
    index = nearkin.Index(X)
    yield "Index: build"
    steps = {
        "query": lambda: index.query(Q, 5),
        "query_radius": lambda: index.query_radius(Q, 4 / len(X) ** 0.25),
        "save": lambda: index.save(directory / "i"),
        "load, and query one row": lambda: nearkin.Index.load(directory / "i").query(Q[:1], 5),
        "add, remove, query one row": lambda: (index.add(Q), index.remove(0), index.query(Q[:1], 5)),
    }
    yield from run_steps("Index", steps)


def run_command_steps(directory):
    for name in COMMANDS:
        if status := run_command(name, directory)[0]:
            raise SystemExit(f"nearkin {name} exited with status {status}.")
        yield f"nearkin {name}"


GROUPS = {
    "reading": run_reading_steps,
    "regressor": run_regressor_steps,
    "classifier": run_classifier_steps,
    "similar": run_auto_neighbors_steps,
    "imputers": run_imputer_steps,
    "drop_in": run_drop_in_steps,
    "index": run_index_steps,
    "commands": run_command_steps,
}


def get_cpu_seconds():
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def time_steps(steps, clock):
    start_time = clock()
    for name in steps:
        if name:
            yield name, clock() - start_time
        start_time = clock()


def benchmark_row_counts(root_directory, row_counts, groups, clock):
    logging.getLogger("nearkin").setLevel(logging.ERROR)
    warm_up_directory, *directories = (
        write_tables(root_directory / str(size_index), generate_mixed_table, row_count)
        for size_index, row_count in enumerate([500, *row_counts])
    )
    print_table_header(
        "CPU seconds" if clock is get_cpu_seconds else "Seconds", *(f"{row_count:,} rows" for row_count in row_counts)
    )
    for group in map(GROUPS.get, groups):
        if group is not run_command_steps:
            [*group(warm_up_directory)]  # Warm up: import modules and load kernels.
        for steps in zip(*(time_steps(group(directory), clock) for directory in directories), strict=True):
            print_table_row(steps[0][0], *(f"{seconds:.3g}" for _, seconds in steps))


# Each generator takes `row_count` and the size of the dimension that it stresses. The target is the last column, and at
# least one column has missing values.


def insert_nulls(values, rng):
    return pl.Series(np.where(rng.random(len(values)) < 0.1, np.nan, values), nan_to_null=True)


def generate_factor_columns(row_count, column_count, rng):
    """Return `column_count` noisy linear combinations of three latent factors, and the first factor."""
    factors = rng.normal(size=(row_count, 3))
    values = factors @ rng.normal(size=(3, column_count)) + rng.normal(size=(row_count, column_count))
    frame = pl.DataFrame(
        values.round(2), schema=[f"x{column_index}" for column_index in range(column_count)], orient="row"
    )
    return frame.with_columns(x0=insert_nulls(frame["x0"].to_numpy(), rng)), factors[:, 0]


def generate_categorical_table(row_count, category_count):
    rng = np.random.default_rng(0)
    frame, factor = generate_factor_columns(row_count, 4, rng)
    shop, item = rng.integers(category_count, size=(2, row_count))
    labels = {"shop": "s" + insert_nulls(shop, rng).cast(int).cast(str), "item": "i" + pl.Series(item).cast(str)}
    return frame.with_columns(**labels, y=(factor + rng.normal(size=category_count)[shop]).round(2))


def generate_multiclass_table(row_count, class_count):
    rng = np.random.default_rng(0)
    frame, factor = generate_factor_columns(row_count, 8, rng)
    return frame.with_columns(y="c" + pl.Series(factor.argsort().argsort() * class_count // row_count).cast(str))


def generate_text_table(row_count, vocabulary_size):
    rng = np.random.default_rng(0)
    frame, factor = generate_factor_columns(row_count, 3, rng)
    vocabulary = np.array(["".join(rng.choice([*"abcdefghiklmnoprstu"], 6)) for _ in range(vocabulary_size)])
    title, body = (rng.zipf(1.2, (row_count, length)) % vocabulary_size for length in (6, 30))
    text_columns = {
        name: pl.Series([*map(" ".join, vocabulary[word_ids])]) for name, word_ids in (("title", title), ("body", body))
    }
    return frame.with_columns(**text_columns, y=(factor + (body == 5).sum(axis=1)).round(2))


def generate_date_table(row_count, date_column_count):
    rng = np.random.default_rng(0)
    frame, factor = generate_factor_columns(row_count, 3, rng)
    days = rng.integers(2000, size=(date_column_count, row_count))
    date_columns = {
        f"day{column_index}": pl.Series(np.datetime64("2020-01-01") + day_offsets).dt.strftime("%d/%m/%Y")
        for column_index, day_offsets in enumerate(days)
    }
    return frame.with_columns(**date_columns, y=(factor + np.sin(days[0] / 58)).round(2))


def generate_wide_table(row_count, column_count):
    frame, factor = generate_factor_columns(row_count, column_count, np.random.default_rng(0))
    return frame.with_columns(y=factor.round(2))


def generate_incomplete_table(row_count, column_count):
    rng, frame = np.random.default_rng(1), generate_wide_table(row_count, column_count)
    return frame.with_columns(insert_nulls(frame[name].to_numpy(), rng).alias(name) for name in frame.columns[1:-1])


# Each shape has a base size and one with four times as many values. The slowest are first, to balance the load.
SHAPES = {
    "columns": (generate_wide_table, "{:,} rows, {:,} columns", (300, 5000), (300, 20_000)),
    "gaps": (generate_incomplete_table, "{:,} rows, {:,} columns with gaps", (1000, 20), (1000, 80)),
    "texts": (generate_text_table, "{:,} rows, 2 texts of {:,} words", (2000, 5000), (8000, 5000)),
    "categories": (generate_categorical_table, "{:,} rows, 2 columns of {:,} categories", (4000, 500), (16_000, 2000)),
    "classes": (generate_multiclass_table, "{:,} rows, {:,} classes", (4000, 200), (16_000, 800)),
    "dates": (generate_date_table, "{:,} rows, {:,} columns of dates", (2000, 10), (2000, 40)),
}


def benchmark_shapes(root_directory, shape_names, command_names):
    """Time each command on one thread, so that its CPU time excludes busy-waiting. One table runs per core."""

    def measure_shape(shape_name, size):
        generate_table, title = SHAPES[shape_name][:2]
        directory, cells = root_directory / "-".join(map(str, [shape_name, *size])), []
        writer_pool.submit(write_tables, directory, generate_table, *size).result()
        for name in command_names:
            status, usage = run_command(name, directory, OMP_NUM_THREADS="1", POLARS_MAX_THREADS="1")
            outcome = "" if not status else ", refused" if status == 1 else ", stopped"
            cells.append(f"{usage.ru_utime + usage.ru_stime:.1f} ({usage.ru_maxrss / 1e6:.2f}){outcome}")
        return title.format(*size), *cells

    print_table_header("CPU seconds (peak GB)", *command_names)
    cases = [(shape_name, size) for shape_name in shape_names for size in SHAPES[shape_name][2:]]
    # A child inherits this process's peak RSS, so the tables are generated in a separate process.
    writer_pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with writer_pool, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for table_row in pool.map(lambda case: measure_shape(*case), cases):
            print_table_row(*table_row)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", type=int, default=[1000, 10_000, 100_000])
    parser.add_argument("--shapes", nargs="*", choices=SHAPES)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*GROUPS, *SHAPE_COMMANDS, "audit MODEL"],
        help="Commands that read a model require fit.",
    )
    parser.add_argument("--cpu", action="store_true", help="Count CPU seconds, for a busy machine.")
    parser.add_argument("--keep", type=Path, help="A directory in which to keep the tables and models.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root_directory = arguments.keep or Path(temporary_directory)
        if arguments.shapes is None:
            benchmark_row_counts(
                root_directory,
                arguments.rows,
                arguments.only or GROUPS,
                get_cpu_seconds if arguments.cpu else time.perf_counter,
            )
        else:
            benchmark_shapes(root_directory, arguments.shapes or SHAPES, arguments.only or SHAPE_COMMANDS)


if __name__ == "__main__":
    main()
