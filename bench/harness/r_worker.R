# The server side of workers.RWorker. A request is a line with the path of an R script. A reply is
# a line with "ok" and the script's numeric value, or "unavailable" or "error" and a message.

calls <- list()

# Returns the index of a new call. `prepare` takes the list `data` and returns the function to time.
prepare_call <- function(prepare, data) {
  calls[[length(calls) + 1]] <<- prepare(data)
  length(calls)
}

# Returns the median seconds, followed by the answer.
measure_call <- function(index, min_seconds) {
  invisible(gc())
  times <- numeric()
  while (sum(times) < min_seconds) {
    start <- as.double(Sys.time())
    answer <- calls[[index]]()
    times <- c(times, as.double(Sys.time()) - start)
  }
  Sys.sleep(0.15) # OpenMP and OpenBLAS threads spin after a call
  c(median(times), answer)
}

format_failure <- function(status) {
  function(error) c(status, gsub("\n", " ", conditionMessage(error)))
}

requests <- file("stdin", "r")
while (length(path <- readLines(requests, 1))) {
  reply <- tryCatch(
    {
      capture.output(value <- suppressMessages(suppressWarnings(source(path)$value)))
      c("ok", sub("NA", "nan", sprintf("%.17g", as.double(value))))
    },
    packageNotFoundError = format_failure("unavailable"),
    error = format_failure("error")
  )
  cat(reply, "\n")
  flush(stdout())
}
