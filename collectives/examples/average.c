/* Averages a vector over the ranks of a job.
 *   cc average.c -lweft -o average && mpirun -n 4 ./average */
#include <stdio.h>
#include <stdlib.h>
#include <weft.h>

enum { COUNT = 1 << 20 };
static float gradients[COUNT];

static void check(weftResult_t result) {
  if (result != weftSuccess) {
    fprintf(stderr, "%s\n", weftGetLastError());
    exit(1);
  }
}

int main(void) {
  weftComm_t comm;
  int rank, ranks;
  check(weftCommInitFromEnv(&comm, weftHost));
  check(weftCommUserRank(comm, &rank));
  check(weftCommCount(comm, &ranks));

  for (int i = 0; i < COUNT; i++) gradients[i] = (float)rank;
  check(weftAllReduce(gradients, gradients, COUNT, weftFloat32, weftAvg, comm, NULL));

  if (rank == 0) printf("the average of %d ranks is %g\n", ranks, gradients[0]);
  check(weftCommDestroy(comm));
}
