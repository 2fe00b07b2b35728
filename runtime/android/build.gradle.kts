plugins {
    // No version: it comes with the app's plugin, which the root project has loaded.
    id("com.android.library")
}

// In the root's gradle.properties, clmlc.clmlSdk=FOLDER builds the CLML shim with Qualcomm's SDK.
val clmlSdk = providers.gradleProperty("clmlc.clmlSdk").getOrElse("")

android {
    namespace = "dev.clmlc"
    // Not the newest: from version 9, the plugin requires at least as much of the app.
    compileSdk = 34

    defaultConfig {
        minSdk = 24
        consumerProguardFiles("consumer-rules.pro")
        // No abiFilters: an app with only arm64 code could not be installed on other phones or on
        // most emulators, even to fall back to its CPU. The app's own filter chooses what it ships.
        externalNativeBuild {
            cmake {
                // In debug builds too, which would hash and validate models at -O0.
                arguments += "-DCMAKE_BUILD_TYPE=RelWithDebInfo"
                targets += "clmlc_jni"
                if (clmlSdk.isNotEmpty()) {
                    val folder = rootDir.resolve(clmlSdk).invariantSeparatorsPath
                    arguments += "-DCLMLC_CLML_SDK=$folder"
                    targets += "clmlc_clml"
                }
            }
        }
    }

    externalNativeBuild {
        cmake {
            path = file("src/main/cpp/CMakeLists.txt")
        }
    }

    compileOptions {
        sourceCompatibility = JavaVersion.VERSION_1_8
        targetCompatibility = JavaVersion.VERSION_1_8
    }
}
