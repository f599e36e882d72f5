#ifndef SECATEUR_H
#define SECATEUR_H

/* The C interface, for C99 and for any language that calls C. It is in secateur::compiled.
 *
 * A function that can fail returns a status, and then writes no handle and changes no weights. No
 * exception leaves it. In a struct of options every field's default is 0, and a null pointer to one
 * means all the defaults. Freeing a null handle does nothing. */

/* NOLINTBEGIN(modernize-*,performance-enum-size) */
#include <stddef.h>
#include <stdint.h>

/* 10000 * major + 100 * minor + patch. Before 1.0, another minor version is another interface. */
#define SECATEUR_VERSION 200

#ifdef __cplusplus
extern "C" {
#endif
#ifdef __GNUC__
#pragma GCC visibility push(default)
#endif

/* What a call that can fail returns. `secateur_message` gives the cause. */
typedef enum secateur_status {
  SECATEUR_OK,
  SECATEUR_REFUSED, /* A bad argument, bad data, or a file that cannot be read. */
  SECATEUR_NAN,     /* A score is NaN. */
  SECATEUR_OUT_OF_MEMORY,
  SECATEUR_FAILED /* Anything else, such as a thread that would not start. */
} secateur_status;

/* That of the library, which should equal SECATEUR_VERSION. */
int secateur_version(void);

/* Why this thread's latest failed call failed, in UTF-8. Valid until another of them fails. */
const char* secateur_message(void);

/* The values of a `dtype`. */
enum { SECATEUR_FLOAT32, SECATEUR_FLOAT16, SECATEUR_BFLOAT16, SECATEUR_FLOAT64 };

/* The caller's memory, at any alignment. */
typedef struct secateur_tensor {
  void* data;
  int32_t dtype;
  int32_t rank;
  int64_t shape[8];
  const int64_t* strides; /* In elements; null for row-major order. */
} secateur_tensor;

/* Threads and scratch. It serves one calling thread at a time. */
typedef struct secateur_cpu secateur_cpu;

/* For `secateur_cpu_create`. */
typedef struct secateur_cpu_options {
  int32_t threads; /* The caller's included; 0 for the cores that the process may use. */
  /* The host's own pool, in place of the executor's. It must call task(work, i) once for each i in
   * [0, count), on any threads, and return when all have returned. */
  void (*pool)(void* context, int32_t count, void (*task)(void* work, int32_t i), void* work);
  void* context;
} secateur_cpu_options;

/* Makes an executor. The options may be null. */
secateur_status secateur_cpu_create(const secateur_cpu_options* options, secateur_cpu** made);
/* Ends its threads. Masks, files and layers outlive it. */
void secateur_cpu_free(secateur_cpu* cpu);

/* One bit for each element of a tensor. */
typedef struct secateur_mask secateur_mask;

/* The values of a `criterion`. */
enum { SECATEUR_LEVEL, SECATEUR_L1, SECATEUR_L2, SECATEUR_FPGM };

/* How many weights go, and which. */
typedef struct secateur_pruning {
  double sparsity;   /* The share to prune. */
  int32_t per_row;   /* Whether each row loses that share. */
  int32_t n, m;      /* In place of those two: keep n of every m neighbouring inputs. */
  int32_t criterion; /* SECATEUR_LEVEL ranks single weights, and the others whole channels. */
  int32_t axis;      /* Of those channels. */
} secateur_pruning;

/* Chooses the weights to keep, and changes none. */
secateur_status secateur_mask_create(secateur_cpu* cpu, const secateur_tensor* weights,
                                     const secateur_pruning* pruning, secateur_mask** made);
/* Writes +0 to the pruned weights. */
secateur_status secateur_mask_apply(secateur_cpu* cpu, const secateur_mask* mask,
                                    const secateur_tensor* weights);
/* The number of elements whose bit is 1. */
secateur_status secateur_mask_count_kept(secateur_cpu* cpu, const secateur_mask* mask,
                                         int64_t* kept);
/* 1 keeps; in row-major order, lowest bit first. Valid until the mask is freed. */
secateur_status secateur_mask_bits(const secateur_mask* mask, const uint8_t** bits, size_t* bytes);
/* Frees it and its bits. */
void secateur_mask_free(secateur_mask* mask);

/* The values of a `format`. */
enum {
  SECATEUR_INTEGERS,
  SECATEUR_FP8_E4M3,
  SECATEUR_FP8_E5M2,
  SECATEUR_MXFP8_E4M3,
  SECATEUR_MXFP8_E5M2,
  SECATEUR_MXFP4,
  SECATEUR_NVFP4
};

/* Scales are chosen from each unit's lowest and highest value. */
typedef struct secateur_quantization {
  int32_t format;
  int32_t bits;        /* Of integers, from 2 to 16; 0 for 8. */
  int32_t affine;      /* Whether integers have a zero point. */
  int32_t scale_dtype; /* Of integers and plain FP8. */
  /* The neighbours along the last axis that share a scale. 0 is the format's own number or else a
   * whole row, and -1 the whole tensor. */
  int64_t group;
} secateur_quantization;

/* Rounds to the grid and back. `out` has the shape and dtype of `in`, and may be the same. */
secateur_status secateur_fake_quantize(secateur_cpu* cpu, const secateur_tensor* in,
                                       const secateur_quantization* quantization,
                                       const secateur_tensor* out);

/* A packed or plain safetensors file, checked and mapped. Any thread may read it. */
typedef struct secateur_file secateur_file;

/* A damaged file is refused here, before any tensor is read. */
secateur_status secateur_file_open(const char* path, secateur_file** opened);
/* Its tensors are numbered in name order. A null file has none. */
int64_t secateur_file_count(const secateur_file* file);
/* Valid until the file is freed. Null if there is no such tensor. */
const char* secateur_file_name(const secateur_file* file, int64_t index);
/* Sets the dtype, rank and shape that a floating tensor unpacks to, with no data or strides. */
secateur_status secateur_file_describe(const secateur_file* file, const char* name,
                                       secateur_tensor* described);
/* `out` is as that describes it, with your data. Codes can go to any dtype. */
secateur_status secateur_file_unpack(secateur_cpu* cpu, const secateur_file* file, const char* name,
                                     const secateur_tensor* out);
/* Unmaps it. Layers that were made from it go on working. */
void secateur_file_free(secateur_file* file);

/* A linear layer, laid out for speed. It needs nothing that it was made from, and any number of
 * threads may run it at once, each with its own executor. */
typedef struct secateur_layer secateur_layer;

/* The values of a `kernel`. */
enum {
  SECATEUR_AUTOMATIC,
  SECATEUR_DENSE,
  SECATEUR_CODES,
  SECATEUR_BITMASK,
  SECATEUR_TWO_OF_FOUR,
  SECATEUR_INDEXED
};

/* How a layer is laid out. */
typedef struct secateur_layer_options {
  int64_t batch;            /* The vectors that a call will usually have; 0 for 1. */
  int32_t int8_activations; /* Whether codes may multiply inputs that are rounded to int8. */
  int32_t kernel;
} secateur_layer_options;

/* A layer's outputs, inputs, size in memory and kernel. */
typedef struct secateur_layer_info {
  int64_t rows;
  int64_t columns;
  int64_t bytes;
  int32_t kernel;
  const char* description; /* Valid until the layer is freed. */
} secateur_layer_info;

/* The mask, the quantization and the bias may each be null, for none. */
secateur_status secateur_layer_create(secateur_cpu* cpu, const secateur_tensor* weights,
                                      const secateur_mask* mask,
                                      const secateur_quantization* quantization,
                                      const secateur_tensor* bias,
                                      const secateur_layer_options* options, secateur_layer** made);
/* From the tensors with these names. That of the bias may be null. */
secateur_status secateur_layer_from_file(secateur_cpu* cpu, const secateur_file* file,
                                         const char* weights, const char* bias,
                                         const secateur_layer_options* options,
                                         secateur_layer** made);
/* Fills `info`. */
secateur_status secateur_layer_describe(const secateur_layer* layer, secateur_layer_info* info);
/* `in` is [columns] or [batch, columns], and `out` [rows] or [batch, rows]. It allocates nothing
 * if the executor has made or run this layer for a batch at least as large. */
secateur_status secateur_layer_run(secateur_cpu* cpu, const secateur_layer* layer,
                                   const secateur_tensor* in, const secateur_tensor* out);
/* No thread may still be running it. */
void secateur_layer_free(secateur_layer* layer);

#ifdef __GNUC__
#pragma GCC visibility pop
#endif
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size) */

#endif
