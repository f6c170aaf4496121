/* NCCL's printf-style logger: formats the line and hands it to Rust. */
#include <stdarg.h>
#include <stdio.h>

void weft_foreign_log_line(int level, const char *line);

void weft_foreign_logger(int level, unsigned long flags, const char *file, int line,
                         const char *format, ...) {
  char text[2048];
  va_list arguments;
  (void)flags, (void)file, (void)line;
  va_start(arguments, format);
  int length = vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  if (length >= 0) weft_foreign_log_line(level, text);
}
