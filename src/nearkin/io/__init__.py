"""Reading files into tables, and writing results to files.

source.py                                  opens a path, decompresses it and decodes it to UTF-8
csv.py, excel.py, parquet.py, formats.py   parse one format each into a `RawTable` (raw_table.py)
header_detection.py                        classifies rows as titles, headers, data, totals and footnotes
read.py                                    builds a `FileTable`, whose columns `nearkin.preprocessing` parses
queries.py                                 matches a file's columns to a model's
write.py                                   appends predictions to the input rows, and writes tables
"""
