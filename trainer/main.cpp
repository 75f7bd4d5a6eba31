#include <lockstep/trainer/trainer.h>

int main(int argc, char** argv) { return lockstep::Trainer().main(argc, argv); }
