"""A long history, made quickly by copying the rows of one real run."""

import contextlib
import sqlite3

_COPY = """
WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < :count)
INSERT INTO copies SELECT n, printf('%012x', n * 2654435761 % (1 << 32) * 65521),
    strftime('%Y-%m-%dT%H:%M:%S.000000Z', 'now', (n - :count - 60) || ' seconds') FROM numbers;
INSERT INTO events (key, time, type, run, body)
    SELECT replace(key, run, id), moment, type, id, replace(replace(body, run, id), time, moment)
    FROM copies CROSS JOIN original;
INSERT INTO runs SELECT copies.id, 'run' || n, moment, moment, replace(replace(replace(replace(
        body, runs.id, copies.id), started, moment), ended, moment), '"name":null', '"name":"run' || n || '"')
    FROM copies CROSS JOIN runs;
INSERT INTO recipes SELECT id, body, 0 FROM copies CROSS JOIN recipes
"""


def lengthen(path, events):
    """The history must hold one run, without a name. Its copies, run1 and on, ended a second apart."""
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("PRAGMA cache_size = -200000")
        connection.execute("CREATE TEMP TABLE original AS SELECT * FROM events ORDER BY seq")
        connection.execute("CREATE TEMP TABLE copies (n INTEGER PRIMARY KEY, id TEXT, moment TEXT)")
        ((each,),) = connection.execute("SELECT count(*) FROM original")
        for statement in _COPY.split(";"):
            connection.execute(statement, {"count": events // each})
    return events // each
