/* Times an in-place float all-reduce. For each BYTES:ITERATIONS, prints BYTES and microseconds. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static void sum(float *data, int count, int times) {
  while (times--) MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
  int rank, bytes, iterations;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  for (int arg = 1; arg < argc; arg++) {
    if (sscanf(argv[arg], "%d:%d", &bytes, &iterations) != 2) MPI_Abort(MPI_COMM_WORLD, 2);
    int count = bytes / (int)sizeof(float);
    float *data = malloc(bytes);
    if (!data) MPI_Abort(MPI_COMM_WORLD, 1);
    for (int i = 0; i < count; i++) data[i] = 1;
    sum(data, count, iterations / 4);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    sum(data, count, iterations);
    if (rank == 0) printf("%d %f\n", bytes, (MPI_Wtime() - start) / iterations * 1e6);
    free(data);
  }
  return MPI_Finalize();
}
