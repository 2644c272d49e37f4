// Counts a tensor into bins keyed on the top 19 bits of each float32, with the magnitude rounded up.
//
// The 2^19 bins do not fit in shared memory, but nearly all of a tensor's values lie within a few
// exponents. Each block keeps those exponents in shared memory (its window), and sends the rare
// outliers straight to global memory.

constexpr unsigned THREADS = 1024;
constexpr unsigned LANES = 32;
constexpr unsigned LOADS = 4;  // 16-byte loads that a thread keeps in flight
constexpr unsigned EXPONENTS = 256;
constexpr unsigned BINS_PER_EXPONENT = 1024;
constexpr unsigned DROPPED_BITS = 13;
constexpr unsigned ROUND_UP = (1u << DROPPED_BITS) - 1;
constexpr unsigned NEGATIVE = EXPONENTS * BINS_PER_EXPONENT;  // the sign's bit in a key
constexpr unsigned MAGNITUDE = 0x7FFFFFFF;
constexpr unsigned INFINITE = 0x7F800000;
constexpr unsigned WARP = 0xFFFFFFFF;

// The words that follow the bins, as histogram.py reads them. All start at zero.
enum : unsigned { NANS = 2 * NEGATIVE, POSITIVE_INFINITIES, NEGATIVE_INFINITIES, HIGHEST, NEGATED_LOWEST };

struct Half {
    unsigned short bits;
};

template <typename T>
struct alignas(16) Pack {
    static constexpr unsigned SIZE = 16 / sizeof(T);
    T values[SIZE];
};

__device__ float widen(Half value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
}

// An integer that sorts as the float does, so that atomicMax applies.
__device__ unsigned sortable(float value) {
    unsigned bits = __float_as_uint(value);
    return bits >> 31 ? ~bits : bits | ~MAGNITUDE;
}

// The word that counts a value. Zeros of either sign share one.
__device__ unsigned word_of(float value) {
    unsigned magnitude = __float_as_uint(value) & MAGNITUDE, sign = __float_as_uint(value) >> 31;
    if (magnitude >= INFINITE) return magnitude > INFINITE ? NANS : POSITIVE_INFINITIES + sign;
    return magnitude ? sign * NEGATIVE + ((magnitude + ROUND_UP) >> DROPPED_BITS) : 0;
}

// Neighbours are often the same outlier (a mask, a dead channel), so one lane adds for all that agree.
__device__ __noinline__ void count_outlier(float value, unsigned* counts, unsigned weight) {
    unsigned word = word_of(value), alike = __match_any_sync(__activemask(), word);
    if (threadIdx.x % LANES == __ffs(alike) - 1) atomicAdd(counts + word, __popc(alike) * weight);
}

// One thread's part in its block's count. The window has `width` bins of each sign, interleaved.
struct Counter {
    unsigned* window;
    unsigned* counts;
    unsigned width, weight;
    float lowest = __uint_as_float(INFINITE), highest = -__uint_as_float(INFINITE);

    __device__ void clear() {
#pragma unroll 1
        for (unsigned i = threadIdx.x; i < (2 * width + LANES) / 4; i += THREADS)
            reinterpret_cast<uint4*>(window)[i] = {};
        __syncthreads();
    }

    __device__ void include(float value) { lowest = fminf(lowest, value), highest = fmaxf(highest, value); }

    // Through shared memory first, since every warp on the GPU would queue on these three words.
    __device__ void flush_scalars(unsigned zeros) {
        __syncthreads();
        if (threadIdx.x < 3) window[threadIdx.x] = 0;
        __syncthreads();
        for (unsigned distance = LANES / 2; distance; distance /= 2) {
            zeros += __shfl_xor_sync(WARP, zeros, distance);
            lowest = fminf(lowest, __shfl_xor_sync(WARP, lowest, distance));
            highest = fmaxf(highest, __shfl_xor_sync(WARP, highest, distance));
        }
        if (threadIdx.x % LANES == 0) {
            atomicAdd(window, zeros);
            atomicMax(window + 1, sortable(highest));
            atomicMax(window + 2, sortable(-lowest));
        }
        __syncthreads();
        if (threadIdx.x == 0) {
            atomicAdd(counts, window[0] * weight);
            atomicMax(counts + HIGHEST, window[1]);
            atomicMax(counts + NEGATED_LOWEST, window[2]);
        }
    }
};

// Its window holds the busiest exponents of a sample. A spare word for each lane takes zeros and outliers.
class FloatCounter : Counter {
    unsigned first_key, outliers = 0;

    // The first exponent of the window that holds the most samples, one from each thread.
    __device__ unsigned choose_window(float sample, unsigned exponents) {
        unsigned* votes = window;
        unsigned* best = window + EXPONENTS;
        if (threadIdx.x <= EXPONENTS) votes[threadIdx.x] = 0;
        __syncthreads();
        atomicAdd(votes + ((__float_as_uint(sample) & MAGNITUDE) >> 23), 1);
        __syncthreads();
        // Exponent 0 holds zero and exponent 255 the non-finite values, which no window may hold.
        unsigned first = threadIdx.x + 1, held = 0;
        if (first + exponents < EXPONENTS) {
            // The top exponent gets no vote: it is room for values larger than any sample.
            for (unsigned i = 0; i + 1 < exponents; ++i) held += votes[first + i];
            atomicMax(best, held * EXPONENTS + (EXPONENTS - first));
        }
        __syncthreads();
        first = EXPONENTS - *best % EXPONENTS;
        __syncthreads();
        return first;
    }

    // At least `width` for a value outside the window: one below it wraps around.
    __device__ unsigned bin_of(float value) const {
        return ((__float_as_uint(value) & MAGNITUDE) + ROUND_UP - (first_key << DROPPED_BITS)) >> DROPPED_BITS;
    }

    __device__ bool is_outlier(float value) const { return (bin_of(value) >= width) & (value != 0); }

  public:
    __device__ FloatCounter(Counter counter, float sample) : Counter(counter) {
        first_key = choose_window(sample, width / BINS_PER_EXPONENT) * BINS_PER_EXPONENT;
        clear();
    }

    // Zeros and outliers take no branch of their own, which would split every warp on a Relu's output.
    template <unsigned SIZE>
    __device__ void add(const float (&values)[SIZE]) {
        bool has_outlier = false;
#pragma unroll
        for (float value : values) {
            unsigned word = 2 * bin_of(value) + (__float_as_uint(value) >> 31);
            atomicAdd(window + min(word, 2 * width + threadIdx.x % LANES), 1);
            has_outlier |= is_outlier(value);
        }
        if (!has_outlier) {
#pragma unroll
            for (float value : values) include(value);
            return;
        }
#pragma unroll
        for (float value : values) {
            if (is_outlier(value)) count_outlier(value, counts, weight), ++outliers;
            if (isfinite(value)) include(value);
        }
    }

    __device__ void flush() {
        __syncthreads();
        for (unsigned bin = threadIdx.x; bin < width; bin += THREADS) {
            uint2 signs = reinterpret_cast<uint2*>(window)[bin];
            if (signs.x) atomicAdd(counts + first_key + bin, signs.x * weight);
            if (signs.y) atomicAdd(counts + NEGATIVE + first_key + bin, signs.y * weight);
        }
        flush_scalars((threadIdx.x < LANES ? window[2 * width + threadIdx.x] : 0) - outliers);  // right once summed
    }
};

// Every float16 has a bin of its own, so its bits serve as the index, and the bins give the extremes. That
// takes a third of the instructions. The window starts at zero, so it has to be a wide one.
struct HalfCounter : Counter {
    __device__ HalfCounter(Counter counter, Half) : Counter(counter) { clear(); }

    template <unsigned SIZE>
    __device__ void add(const Half (&values)[SIZE]) {
        unsigned words[SIZE], largest = 0;
#pragma unroll
        for (unsigned i = 0; i < SIZE; ++i) {
            words[i] = (values[i].bits * 0x10001u >> 15) & 0xFFFF;  // the sign moves to the lowest bit
            largest = max(largest, words[i]);
        }
        if (largest < 2 * width) {
#pragma unroll
            for (unsigned word : words) atomicAdd(window + word, 1);
            return;
        }
#pragma unroll
        for (unsigned i = 0; i < SIZE; ++i) {
            float value = widen(values[i]);
            if (words[i] < 2 * width) atomicAdd(window + words[i], 1);
            else count_outlier(value, counts, weight);
            if (isfinite(value)) include(value);
        }
    }

    __device__ void flush() {
        __syncthreads();
        for (unsigned short bits = threadIdx.x; bits < width; bits += THREADS) {
            uint2 signs = reinterpret_cast<uint2*>(window)[bits];
            float value = widen(Half{bits});
            if (signs.x) atomicAdd(counts + word_of(value), signs.x * weight), include(value);
            if (signs.y) atomicAdd(counts + word_of(-value), signs.y * weight), include(-value);
        }
        flush_scalars(0);
    }
};

// A source says what is counted for a stored value. `seek` moves it to an index, and each `next` steps on.
struct Plain {
    static constexpr bool WRITES = false;
    __device__ void seek(unsigned) {}
    template <typename T>
    __device__ T next(T& stored) { return stored; }
};

struct Widened : Plain {
    __device__ float next(Half& stored) { return widen(stored); }
};

struct Divided : Plain {
    float anchor;
    __device__ float next(float& stored) { return __fdiv_rn(stored, anchor); }
};

// Counts the value plus its channel's bias, and leaves that sum behind, clamped.
struct Epilogue {
    static constexpr bool WRITES = true;
    const float* __restrict__ bias;  // or null
    unsigned channels, plane;
    float low, high;
    unsigned channel, position;

    __device__ void seek(unsigned index) { channel = index / plane % channels, position = index % plane; }

    __device__ float next(float& stored) {
        float value = bias ? stored + __ldg(bias + channel) : stored;
        if (++position == plane) position = 0, channel = channel + 1 == channels ? 0 : channel + 1;
        stored = value < low ? low : value > high ? high : value;  // unlike fminf, this keeps a NaN
        return value;
    }
};

// `length` is at most 2^30, and the host sees to it that no 32-bit count overflows.
template <typename ThreadCounter = FloatCounter, typename T, typename Source>
__device__ void count(T* values, unsigned length, unsigned* counts, unsigned weight, unsigned exponents,
                      Source source) {
    extern __shared__ uint4 shared[];
    using Value = decltype(source.next(*values));
    constexpr unsigned SIZE = Pack<T>::SIZE;
    const unsigned head = min(length, unsigned(-reinterpret_cast<size_t>(values) % 16 / sizeof(T)));
    const unsigned pack_count = (length - head) / SIZE;
    Pack<T>* packs = reinterpret_cast<Pack<T>*>(values + head);
    const unsigned thread = blockIdx.x * THREADS + threadIdx.x, stride = gridDim.x * THREADS;

    // Raw bits, since unpacking them would wait for the loads. __ldcs lets the L2 cache keep the bins instead.
    uint4 coming[LOADS] = {};
    auto fetch = [&](unsigned start) {
#pragma unroll
        for (unsigned k = 0; k < LOADS; ++k)
            if (start + k * stride < pack_count)
                coming[k] = __ldcs(reinterpret_cast<uint4*>(packs + start + k * stride));
    };
    fetch(thread);

    // Each thread samples a value of its own, so that none is read after another thread has rewritten it.
    Value sample = {};
    if (thread < pack_count) {
        unsigned turns = (pack_count - thread + stride - 1) / stride;
        unsigned index = head + (thread + threadIdx.x % turns * stride) * SIZE + threadIdx.x % SIZE;
        T stored = values[index];
        source.seek(index);
        sample = source.next(stored);
    }
    ThreadCounter counter({reinterpret_cast<unsigned*>(shared), counts, exponents * BINS_PER_EXPONENT, weight}, sample);

    for (unsigned start = thread; start < pack_count; start += LOADS * stride) {
        Pack<T> present[LOADS];
#pragma unroll
        for (unsigned k = 0; k < LOADS; ++k) present[k] = reinterpret_cast<Pack<T>&>(coming[k]);
        fetch(start + LOADS * stride);
#pragma unroll
        for (unsigned k = 0; k < LOADS; ++k) {
            unsigned index = start + k * stride;
            if (index >= pack_count) break;
            source.seek(head + index * SIZE);
            Value counted[SIZE];
#pragma unroll
            for (unsigned i = 0; i < SIZE; ++i) counted[i] = source.next(present[k].values[i]);
            counter.add(counted);
            if (Source::WRITES) packs[index] = present[k];
        }
    }

    // The few values before the first whole pack and after the last.
    if (thread < length - pack_count * SIZE) {
        unsigned index = thread < head ? thread : thread + pack_count * SIZE;
        source.seek(index);
        counter.add({source.next(values[index])});
    }
    counter.flush();
}

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 1)

KERNEL count_float(float* values, unsigned length, unsigned* counts, unsigned weight, unsigned exponents) {
    count(values, length, counts, weight, exponents, Plain{});
}

KERNEL count_half(Half* values, unsigned length, unsigned* counts, unsigned weight, unsigned exponents) {
    count<HalfCounter>(values, length, counts, weight, exponents, Plain{});
}

// For a GPU whose shared memory is too small for count_half.
KERNEL count_widened(Half* values, unsigned length, unsigned* counts, unsigned weight, unsigned exponents) {
    count(values, length, counts, weight, exponents, Widened{});
}

KERNEL count_divided(float* values, unsigned length, unsigned* counts, unsigned weight, unsigned exponents,
                     float anchor) {
    count(values, length, counts, weight, exponents, Divided{{}, anchor});
}

KERNEL count_with_epilogue(float* values, unsigned length, unsigned* counts, unsigned weight, unsigned exponents,
                           const float* bias, unsigned channels, unsigned plane, float low, float high) {
    count(values, length, counts, weight, exponents, Epilogue{bias, channels, plane, low, high});
}
