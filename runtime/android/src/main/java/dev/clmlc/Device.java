package dev.clmlc;

/** The OpenCL device of a workspace. */
public final class Device {
    private final String name, driver, kind;
    private final int adrenoModel;
    private final long memoryBytes;

    /** For jni.c. */
    Device(byte[] name, byte[] driver, byte[] kind, int adrenoModel, long memoryBytes) {
        this.name = Native.text(name);
        this.driver = Native.text(driver);
        this.kind = Native.text(kind);
        this.adrenoModel = adrenoModel;
        this.memoryBytes = memoryBytes;
    }

    public String getName() {
        return name;
    }

    public String getDriver() {
        return driver;
    }

    /** "adreno", "gpu" or "cpu". */
    public String getKind() {
        return kind;
    }

    /** Such as 750; 0 if unknown. */
    public int getAdrenoModel() {
        return adrenoModel;
    }

    public long getMemoryBytes() {
        return memoryBytes;
    }

    @Override
    public String toString() {
        return name + " (" + driver + ")";
    }
}
