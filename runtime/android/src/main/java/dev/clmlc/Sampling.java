package dev.clmlc;

/** How an answer's tokens are chosen: by the temperature, then top-k, then top-p. */
public final class Sampling {
    private float temperature = 0.7f, topP = 1;
    private int topK, maxTokens = Integer.MAX_VALUE;
    private Integer seed;

    public float getTemperature() {
        return temperature;
    }

    /** 0 takes the likeliest token. The default is 0.7. */
    public Sampling setTemperature(float temperature) {
        this.temperature = temperature;
        return this;
    }

    public int getTopK() {
        return topK;
    }

    /** Keeps so many of the likeliest tokens. The default, 0, keeps all. */
    public Sampling setTopK(int topK) {
        if (topK < 0) throw ClmlcException.argument("topK must be 0 or more, not " + topK + ".");
        this.topK = topK;
        return this;
    }

    public float getTopP() {
        return topP;
    }

    /** Keeps the fewest tokens that hold this share of the probability. The default is 1. */
    public Sampling setTopP(float topP) {
        // C takes 0 for no cut, which is the opposite.
        if (!(topP > 0 && topP <= 1)) {
            throw ClmlcException.argument("topP must be above 0 and at most 1, not " + topP + ".");
        }
        this.topP = topP;
        return this;
    }

    public int getMaxTokens() {
        return maxTokens;
    }

    /** By default an answer goes on until a stop token. */
    public Sampling setMaxTokens(int maxTokens) {
        if (maxTokens < 0) {
            throw ClmlcException.argument("maxTokens must be 0 or more, not " + maxTokens + ".");
        }
        this.maxTokens = maxTokens;
        return this;
    }

    public Integer getSeed() {
        return seed;
    }

    /** The same seed and tokens give the same answer. With null, each answer gets a new one. */
    public Sampling setSeed(Integer seed) {
        this.seed = seed;
        return this;
    }
}
